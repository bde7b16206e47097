"""The lesion frequency map: the number of patients with a lesion in each atlas voxel, and its figure."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine

from nnunetv2_transrender.imaging.grid import AXIAL, compute_bounding_box, crop_to_foreground, reorient_to_ras
from nnunetv2_transrender.imaging.io import read_volume
from nnunetv2_transrender.imaging.volume import Volume

PANEL_ROWS, PANEL_COLUMNS = 2, 5
SIZE_INCHES, DPI = (7.1, 3.6), 300  # as wide as a journal's two columns
OPACITY = 0.8


def count_patients_per_voxel(patients: Iterable[Sequence[Path]], grid: Volume) -> Volume:
    """Count the `patients` with a lesion in each voxel. Each is a list of mask files on `grid`, and counts once."""
    counts = np.zeros_like(grid.voxels, np.int32)
    for files in patients:
        masks = [read_volume(file).voxels for file in files]
        box = compute_bounding_box(*masks)
        counts[box] += np.any([mask[box] for mask in masks], axis=0)
    return Volume(counts, grid.affine)


def save_overlap_figure(counts: Volume, background: Volume, patient_count: int, path: Path) -> None:
    """Save evenly spaced axial slices of `counts` over `background` to `path`, in radiological orientation."""
    from matplotlib import colormaps
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import ListedColormap, Normalize
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
    from nilearn.plotting import plot_anat  # it is slow to import

    counts, max_count = reorient_to_ras(counts), max(1, int(counts.voxels.max()))
    colour_map, vmax = ListedColormap(colormaps["plasma"](np.linspace(0, 1, max_count), OPACITY)), max_count + 0.5
    anatomy, overlay = (nib.Nifti1Image(each.voxels.astype(np.float32), each.affine) for each in (background, counts))
    head = reorient_to_ras(crop_to_foreground(background))
    (left, back, _), (right, front, _) = apply_affine(head.affine, [(0, 0, 0), np.subtract(head.voxels.shape, 1)])
    margin = 0.06 * (front - back)  # for the labels

    figure = Figure(figsize=SIZE_INCHES, dpi=DPI)
    for row, z_coordinates in enumerate(np.array_split(_select_z_coordinates(counts), PANEL_ROWS)):
        display = plot_anat(
            anatomy,
            display_mode="z",
            cut_coords=z_coordinates.tolist(),
            axes=figure.add_axes((0.005, 1 - (row + 1) / PANEL_ROWS, 0.9, 1 / PANEL_ROWS)),
            black_bg=False,
            threshold=1e-6,
            vmin=0,
            vmax=float(background.voxels.max()),
            annotate=False,
            colorbar=False,
        )
        if counts.voxels.any():
            display.add_overlay(overlay, threshold=0.5, interpolation="nearest", cmap=colour_map, vmin=0.5, vmax=vmax)
        # The patient's right goes on the left. nilearn's `radiological` option flips again with every overlay.
        for z, cut in display.axes.items():
            cut.ax.set(xlim=(right + margin / 3, left - margin / 3), ylim=(back - 2 * margin, front + margin))
            cut.ax.text((left + right) / 2, back - margin, f"z = {z:g}", ha="center", va="center", size=7)
            if z == z_coordinates[0]:
                for letter, x in (("R", right - margin), ("L", left + margin)):
                    cut.ax.text(x, front, letter, ha="center", va="top", size=7)
    ticks = MaxNLocator(6, integer=True, min_n_ticks=1)
    scale = ScalarMappable(Normalize(0.5, vmax), colour_map)
    bar = figure.colorbar(scale, figure.add_axes((0.915, 0.2, 0.015, 0.6)), ticks=ticks)
    bar.set_label(f"Patients with a lesion, of {patient_count:,}", size=8)
    bar.ax.tick_params(labelsize=7)
    figure.savefig(path, pil_kwargs={"compress_level": 3})


def _select_z_coordinates(counts: Volume) -> np.ndarray:
    """Return an integer z in millimetres per panel, evenly spaced over the central 98% of the lesion volume."""
    weights = counts.voxels.sum(axis=(0, 1)) if counts.voxels.any() else np.ones(counts.voxels.shape[AXIAL])
    ends = np.searchsorted(np.cumsum(weights), np.multiply((0.01, 0.99), weights.sum()))
    middle = (np.array(counts.voxels.shape[:AXIAL]) - 1) / 2
    low, high = apply_affine(counts.affine, [(*middle, end) for end in ends])[:, AXIAL]
    offsets = np.arange(PANEL_ROWS * PANEL_COLUMNS) - PANEL_ROWS * PANEL_COLUMNS // 2
    step = max(1, round((high - low) / len(offsets)))
    return round((low + high + step) / 2) + step * offsets
