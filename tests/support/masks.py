"""Small masks and nnU-Net directories for the evaluation and report tests."""

import csv
import json

import nibabel as nib
import numpy as np
from scipy import ndimage

from nnunetv2_transrender.evaluation.metric_config import MetricConfig
from nnunetv2_transrender.evaluation.metrics import score_masks
from nnunetv2_transrender.imaging.volume import Volume

SHAPE = (24, 20, 12)
SPACING = (1.0, 2.0, 5.0)  # a voxel holds 0.01 mL
AFFINE = np.diag([*SPACING, 1])


def fill_boxes(*boxes, value=1):
    """Return a uint8 mask of `SHAPE` with `value` at each of the given index expressions."""
    mask = np.zeros(SHAPE, np.uint8)
    for box in boxes:
        mask[box] = value
    return mask


CUBE = fill_boxes(np.s_[2:6, 2:6, 2:6])
SHIFTED_CUBE = fill_boxes(np.s_[3:7, 2:6, 2:6])  # Dice 0.75 with CUBE
EMPTY = fill_boxes()


def make_blob_mask(rng, shape=SHAPE):
    """Return a random mask with lesions of many sizes, some on the array's edge."""
    noise = ndimage.gaussian_filter(rng.normal(size=shape), rng.uniform(0.5, 1.5))
    return noise > np.quantile(noise, rng.uniform(0.8, 0.998))


def score_arrays(reference, prediction, spacing=SPACING, **config):
    """Score two arrays as boolean masks. Further keywords are fields of `MetricConfig`."""
    masks = (Volume(mask.astype(bool), np.diag([*spacing, 1])) for mask in (reference, prediction))
    return score_masks(*masks, MetricConfig(**config))


def save_array(path, voxels, affine=AFFINE):
    """Write `voxels` as a NIfTI file of the same dtype, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, affine, dtype=voxels.dtype), path)
    return path


def save_masks(directory, masks):
    """Write each of `masks` as NAME.nii.gz, and return `directory`."""
    for name, voxels in masks.items():
        save_array(directory / f"{name}.nii.gz", voxels)
    return directory


def save_dataset_labels(directory, labels):
    """Write a dataset.json that declares the background and `labels`."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "dataset.json").write_text(json.dumps({"labels": {"background": 0, **labels}}))


def save_validation_fold(results, fold, masks):
    """Write a validated fold, with the parts of nnU-Net's layout that evaluation reads."""
    validation = save_masks(results / f"fold_{fold}" / "validation", masks)
    cases = [{"prediction_file": f"/elsewhere/validation/{name}.nii.gz"} for name in masks]
    (validation / "summary.json").write_text(json.dumps({"metric_per_case": cases}))
    (results / "plans.json").write_text(json.dumps({"dataset_name": "Dataset001_Stroke"}))
    return validation


def read_csv_rows(path):
    """Return the rows of a CSV file as dictionaries."""
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
