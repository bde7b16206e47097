"""Export of a mask file as a DICOM Segmentation on the series from which it was made."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nnunetv2_transrender.data.labels import Labels, read_label_map
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.formats import DICOM_SEG_SUFFIX, is_dicom, split_selector
from nnunetv2_transrender.imaging.io import read_scan
from nnunetv2_transrender.imaging.signatures import compute_scan_signature, group_duplicates
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory
from nnunetv2_transrender.utils.files import get_parent_directory


def export_mask(
    mask: Path,
    series: Path,
    output: Path,
    *,
    binary: bool = False,
    segments: Sequence[str] = (),
    force: bool = False,
    overwrite: bool = False,
) -> bool:
    """Write `mask` to `output` on the DICOM `series`, and return whether it is marked as reviewed.

    The keywords are the flags of `transrender export-mask`. Raises TransRenderError if `output` is invalid or exists,
    or if `mask` is on another grid or was predicted from another scan.
    """
    _validate_paths(split_selector(series)[0], output, overwrite)
    from nnunetv2_transrender.imaging.dicom.segmentation import write_segmentation  # an optional dependency

    mask_file = split_selector(mask)[0]
    directory = get_parent_directory(mask_file)
    labels = Labels.from_directories((directory, get_parent_directory(directory)))
    labels = replace(labels, merged=binary, segments=segments)
    label_map, scan = read_label_map(mask, labels), read_scan(series)
    label_map, provenance = label_map.to_grid(scan), MaskDirectory.find_provenance(mask_file)
    if provenance and provenance.scans and not force:  # two patients' series can share a grid
        first, second = group_duplicates([provenance.scans, [compute_scan_signature(scan.voxels)]], [(), ()])
        if first != second:
            raise TransRenderError(
                f"{mask} was predicted from another scan than {series}. Check the patient, or pass --force."
            )
    if labels.ignore is not None:
        label_map = label_map.clear_voxels(label_map.volume.voxels == labels.ignore)
    values = sorted(label_map.present_values) or [1]
    default_names = {value: f"label {value}" if values[1:] else "lesion" for value in values}
    names = labels.names if binary else labels.segment_names or default_names
    is_reviewed = not provenance or provenance.reviewed
    output.parent.mkdir(parents=True, exist_ok=True)
    write_segmentation(output, label_map.volume, series, names, reviewed=is_reviewed)
    return is_reviewed


def _validate_paths(series: Path, output: Path, overwrite: bool) -> None:
    """Raise TransRenderError unless `series` is DICOM and `output` is a writable .dcm path outside it."""
    if not (series.exists() and is_dicom(series)):
        raise TransRenderError(f"--series must be a DICOM directory or file, which {series} is not.")
    if output.suffix.lower() != DICOM_SEG_SUFFIX or output.is_dir():
        raise TransRenderError(f"-o must name a file that ends in {DICOM_SEG_SUFFIX}, not {output}.")
    if output.resolve().is_relative_to(series.resolve()):
        raise TransRenderError(f"{output} is among the files of the scan {series}. Choose another output.")
    if os.path.lexists(output) and not overwrite:
        raise TransRenderError(f"{output} exists. Choose another output, or pass --overwrite.")
