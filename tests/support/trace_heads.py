"""Perturbations and scoring for brain extraction. A head is (trace `Volume` in RAS order, brain mask, lesion mask)."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from nnunetv2_transrender.imaging.brain_mask import compute_brain_mask
from nnunetv2_transrender.imaging.grid import reorient_to_ras
from nnunetv2_transrender.imaging.io import read_mask, read_scan


def read_trace_head(dwi_path, brain_path, lesion_path):
    """Read a head from files. If `brain_path` is None, the brain mask is computed from the trace."""
    scan = reorient_to_ras(read_scan(dwi_path, "DWI"))
    brain = read_mask(brain_path, scan).voxels > 0 if brain_path else compute_brain_mask([scan], ["DWI"]).voxels
    lesion = read_mask(lesion_path, scan).voxels > 0 if lesion_path else np.zeros(scan.voxels.shape, bool)
    return scan, brain, lesion


def add_bias_field(head, axis, factor=4):
    """Scale intensity by `factor` across the brain along `axis`, or from centre to surface if `axis` is None."""
    scan, brain, lesion = head
    indices = np.argwhere(brain)
    ramps = (np.moveaxis(np.indices(brain.shape), 0, -1) - indices.mean(axis=0)) / np.ptp(indices, axis=0)
    exponent = np.square(2 * ramps).sum(axis=-1).clip(0, 1.3) if axis is None else ramps[..., axis].clip(-0.6, 0.6)
    return replace(scan, voxels=scan.voxels * factor**exponent), brain, lesion


def rotate_head(head, degrees):
    """Rotate the head about the left-right axis within the same field of view."""
    scan, brain, lesion = head
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    rotation = np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]) * scan.spacing / np.array(scan.spacing)[:, None]
    centre = np.argwhere(brain).mean(axis=0)
    voxels, brain, lesion = (
        ndimage.affine_transform(array.astype(np.float32), rotation, centre - rotation @ centre, order=1)
        for array in (scan.voxels, brain, lesion)
    )
    return replace(scan, voxels=voxels), brain > 0.5, lesion > 0.5


def add_bright_infarct(head, volume_ml):
    """Set `volume_ml` of tissue, from the left surface inwards, to 2.5 times the median intensity. CSF stays dark."""
    scan, brain, lesion = head
    median = np.median(scan.voxels[brain])
    tissue = brain & (scan.voxels > 0.6 * median)
    points = np.argwhere(tissue) * scan.spacing
    distances = np.linalg.norm(points - (points[:, 0].min(), *points[:, 1:].mean(axis=0)), axis=1)
    infarct = np.zeros_like(tissue)
    infarct[tissue] = distances.argsort().argsort() < volume_ml * 1000 / np.prod(scan.spacing)
    return replace(scan, voxels=np.where(infarct, 2.5 * median, scan.voxels)), brain, lesion | infarct


def score_brain_mask(head):
    """Return the Dice of the computed brain mask, and the fraction of the lesion inside it."""
    scan, brain, lesion = head
    predicted = compute_brain_mask([scan], ["DWI"]).voxels
    dice = 2 * (predicted & brain).sum() / (predicted.sum() + brain.sum())
    return dice, predicted[lesion].mean() if lesion.any() else 1
