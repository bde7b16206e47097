"""Applying a tuned model's size filter to masks that nnU-Net's own commands predicted."""

import pickle
import shutil
from pathlib import Path
from typing import Any

from nnunetv2_transrender.errors import TransRenderError, summarize_error
from nnunetv2_transrender.models.operating_point import OperatingPoint, drop_small_lesions, list_lesion_classes
from nnunetv2_transrender.models.trained_model import TrainedModel
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory
from nnunetv2_transrender.outputs.voxel_digest import VoxelDigest
from nnunetv2_transrender.utils.files import stage_output
from nnunetv2_transrender.utils.parallel import map_cases

# `evaluate` identifies the model of a mask directory by these files, and through it the training cases.
MODEL_DESCRIPTION_FILES = ("dataset.json", "plans.json")


def filter_masks(model: TrainedModel, input_directory: Path, output_directory: Path) -> OperatingPoint:
    """Write a copy of each mask without the lesions that the size filter of `model` drops, and return that filter.

    Raises TransRenderError, and writes nothing, if `model` is not tuned, `input_directory` has no mask, a mask is
    unreadable, or `output_directory` is not empty.
    """
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    size_filter, arguments = _read_size_filter(model)
    suffix = model.dataset_json["file_ending"]
    if not (mask_files := sorted(input_directory.glob(f"[!.]*{suffix}"))):
        raise TransRenderError(f"{input_directory} contains no {suffix} masks.")
    if output_directory.exists() and any(output_directory.iterdir()):
        raise TransRenderError(f"The output directory {output_directory} is not empty. Choose a new one.")
    reader_class = PlansManager(model.plans).image_reader_writer_class

    def filter_mask(file: Path) -> None:
        try:
            (mask,), properties = reader_class().read_seg(str(file))
        except Exception as error:  # nnU-Net's readers share no exception class
            raise TransRenderError(f"Cannot read the mask {file}: {summarize_error(error)}") from None
        reader_class().write_seg(drop_small_lesions(mask, **arguments), str(staging / file.name), properties)
        _copy_provenance(file, staging / file.name)

    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with stage_output(output_directory.resolve()) as staging:
        staging.mkdir()
        map_cases(filter_mask, mask_files, "Filtering", None)
        for file in filter(Path.exists, (input_directory / name for name in MODEL_DESCRIPTION_FILES)):
            shutil.copy(file, staging)
    return size_filter


def write_size_filter(model: TrainedModel, file: Path) -> OperatingPoint:
    """Pickle the size filter of `model` to `file` for nnU-Net 2.8.1's postprocessing command, and return it."""
    size_filter, arguments = _read_size_filter(model)
    if file.suffix != ".pkl":
        raise TransRenderError(f"The size filter's file must end in .pkl, unlike {file}.")
    with stage_output(file) as staged:
        staged.write_bytes(pickle.dumps(([drop_small_lesions], [arguments])))
    return size_filter


def _copy_provenance(source: Path, filtered: Path) -> None:
    """Store the provenance of `source` in `filtered`. Filtering is not a review, and a change voids an acceptance."""
    if not (record := MaskDirectory.find_provenance(source)):
        return
    if not record.edited and (voxels := VoxelDigest.from_path(filtered)):
        is_accepted = record.accepted and voxels.matches(VoxelDigest.from_path(source))
        record = record.model_copy(update={"voxels": voxels, "accepted": is_accepted})
    record.write_header(filtered)


def _read_size_filter(model: TrainedModel) -> tuple[OperatingPoint, dict[str, Any]]:
    """Return the stored size filter, and its keyword arguments for `drop_small_lesions`."""
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

    tuning, reason = model.read_tuning()
    if not tuning:
        raise TransRenderError(reason or "The model is not tuned. Run `transrender tune` first.")
    labels = LabelManager(model.dataset_json["labels"], model.dataset_json.get("regions_class_order"))
    arguments = tuning.size_filter.model_dump(include={"least_voxels", "connectivity"})
    return tuning.size_filter, {"classes": list_lesion_classes(labels), **arguments}
