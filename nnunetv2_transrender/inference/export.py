"""Conversion of logits to masks and probabilities on the scan's grid, and the writing of their files."""

import importlib
import logging
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from acvl_utils.cropping_and_padding.bounding_boxes import insert_crop_into_image
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunetv2_transrender.data.cases import Case
from nnunetv2_transrender.data.labels import Labels
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.formats import DICOM_SEG_SUFFIX, WRITABLE_SUFFIXES
from nnunetv2_transrender.imaging.grid import reorient_to_ras
from nnunetv2_transrender.imaging.io import describe_source, write_mask, write_volume
from nnunetv2_transrender.imaging.volume import Volume
from nnunetv2_transrender.inference.preprocessing import PreprocessedScan, has_reorienting_reader
from nnunetv2_transrender.models.operating_point import OperatingPoint
from nnunetv2_transrender.nnunet_compat import write_case_properties

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Segmentation:
    """A scan's logits. Masks and probabilities are computed lazily, so that an export thread does the resampling."""

    predictor: nnUNetPredictor
    scan: PreprocessedScan
    logits: torch.Tensor
    operating_point: OperatingPoint | None = None
    disagreement: float | None = None
    point_bits: torch.Tensor | None = None

    @cached_property
    def labels(self) -> np.ndarray:
        """The (Z, Y, X) label map at the operating point, in the shape before preprocessing."""
        if self.operating_point is None:
            return self._invert_preprocessing(self.logits.numpy())
        manager = self.predictor.label_manager
        labels = self._invert_preprocessing(self.operating_point.shift_logits(self.logits.numpy(), manager))
        return self.operating_point.remove_small_lesions(labels, manager, self.scan.properties["spacing"])

    @property
    def mask(self) -> Volume:
        """The label map on the scan's original grid."""
        return self.scan.restore_volume(self.labels)

    def compute_probabilities(self) -> np.ndarray:
        """Return the (K, Z, Y, X) probabilities, which do not depend on the operating point."""
        labels, probabilities = self._invert_preprocessing(self.logits.numpy(), with_probabilities=True)
        if self.operating_point is None:
            vars(self)["labels"] = labels  # fills the cache, which avoids a second resampling
        return probabilities

    def compute_point_map(self) -> Volume | None:
        """Return `point_bits`, the render modules' sampled points, on the scan's original grid."""
        if self.point_bits is None:
            return None
        properties = self.scan.properties
        size = tuple(properties["shape_after_cropping_and_before_resampling"])
        cropped = F.interpolate(self.point_bits[None], size, mode="nearest-exact")[0, 0].numpy()
        uncropped = np.zeros(properties["shape_before_cropping"], np.uint8)
        uncropped = insert_crop_into_image(uncropped, cropped, properties["bbox_used_for_cropping"])
        return self.scan.restore_volume(uncropped.transpose(self.predictor.plans_manager.transpose_backward))

    def _invert_preprocessing(self, logits: np.ndarray, with_probabilities: bool = False) -> Any:
        """Resample and uncrop `logits` to a label map, or to a tuple of it and the probabilities."""
        managers = self.predictor.plans_manager, self.predictor.configuration_manager, self.predictor.label_manager
        return convert_predicted_logits_to_segmentation_with_correct_shape(
            logits, *managers, self.scan.properties, with_probabilities, num_threads_torch=torch.get_num_threads()
        )


class NnunetExporter:
    """Writes masks with nnU-Net's writer, in the file format of the training set."""

    def __init__(self, predictor: nnUNetPredictor) -> None:
        self.plans, self.dataset_json = predictor.plans_manager, predictor.dataset_json

    @property
    def suffixes(self) -> tuple[str, ...]:
        """The supported mask suffixes, with the default first."""
        return (self.dataset_json["file_ending"],)

    def validate_destination(self, case: Case, file: Path) -> None:
        """Raise `TransRenderError` if `file`, which has a supported suffix, cannot store the mask of `case`."""

    def write_files(self, segmentation: Segmentation, file: Path, case: Case, save_probabilities: bool) -> None:
        """Write the mask to `file`, and with `save_probabilities` the two files that nnUNetv2_ensemble reads."""
        if save_probabilities:
            probabilities, properties = self._convert_probabilities(segmentation)
            np.savez_compressed(file.with_name(f"{case.name}.npz"), probabilities=probabilities)
            write_case_properties(properties, file.parent, case.name)
        self._write_mask(segmentation, file, case)

    def log_summary(self, segmentation: Segmentation, case: Case, brain_mask_file: Path) -> None:
        """Log nothing, since these formats have no lesion volumes or flags."""

    def _convert_probabilities(self, segmentation: Segmentation) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the probabilities in the voxel order of the plans' reader, and that reader's properties."""
        return segmentation.compute_probabilities(), segmentation.scan.properties

    def _write_mask(self, segmentation: Segmentation, file: Path, case: Case) -> None:
        self.plans.image_reader_writer_class().write_seg(segmentation.labels, str(file), segmentation.scan.properties)


class VolumeExporter(NnunetExporter):
    """Writes masks on the scan's original grid, in any writable 3D format or as a DICOM Segmentation."""

    suffixes = (*WRITABLE_SUFFIXES, DICOM_SEG_SUFFIX)

    def validate_destination(self, case: Case, file: Path) -> None:
        """Raise `TransRenderError` if a .dcm `file` has no DICOM series, is inside one, or needs a missing extra."""
        if file.suffix.lower() != DICOM_SEG_SUFFIX:
            return
        is_readable = not case.error and all(scan.exists() for scan in case.files)  # otherwise reading reports it
        if is_readable and not case.scan_is_dicom[0]:
            raise TransRenderError("A .dcm mask refers to its scan's series, so the first channel must be DICOM.")
        for scan in case.files:
            if file.resolve().is_relative_to(scan.resolve()):
                raise TransRenderError(f"{file} is among the files of the scan {scan}. Choose another output.")
        importlib.import_module("nnunetv2_transrender.imaging.dicom.segmentation")

    def log_summary(self, segmentation: Segmentation, case: Case, brain_mask_file: Path) -> None:
        """Log the case's lesion volumes, DICOM repairs, skull stripping and flags as one record."""
        scan, labels = segmentation.scan, Labels.from_dataset_json(self.dataset_json)
        lines = [f"{case.name}: {labels.format_volumes(segmentation.mask)}"]
        for (name, channel), is_dicom in zip((scan.channels or {}).items(), case.scan_is_dicom, strict=False):
            if is_dicom and channel.repairs:
                lines.append(f"{name}: {'; '.join(channel.repairs)}")
        if scan.brain_mask:
            lines.append(f"removed the skull; the brain mask is {brain_mask_file}")
        lines += [f"check it: {flag}" for flag in scan.flags]
        logger.log(logging.WARNING if scan.flags else logging.INFO, "\n  ".join(lines))

    def _convert_probabilities(self, segmentation: Segmentation) -> tuple[np.ndarray, dict[str, Any]]:
        """Reorient as the plans' reader would, and get its properties by having it read a temporary mask."""
        volumes = map(segmentation.scan.restore_volume, segmentation.compute_probabilities())
        reorients = has_reorienting_reader(self.plans)
        stacked = np.stack([(reorient_to_ras(volume) if reorients else volume).voxels.T for volume in volumes])
        with tempfile.TemporaryDirectory() as directory:
            write_volume(file := Path(directory, f"grid{self.dataset_json['file_ending']}"), segmentation.mask)
            return stacked, self.plans.image_reader_writer_class().read_seg(str(file))[1]

    def _write_mask(self, segmentation: Segmentation, file: Path, case: Case) -> None:
        mask, names = segmentation.mask, Labels.from_dataset_json(self.dataset_json).segment_names
        if file.suffix.lower() == DICOM_SEG_SUFFIX:
            from nnunetv2_transrender.imaging.dicom.segmentation import write_segmentation  # an optional dependency

            write_segmentation(file, mask, Path(describe_source(next(iter(case.scans.values())))), names)
        else:
            write_mask(file, mask.voxels, mask, names)
