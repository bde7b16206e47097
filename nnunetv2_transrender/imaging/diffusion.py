"""b-value files, and computation of the trace image and apparent diffusion coefficient (ADC) of a 4D series."""

from pathlib import Path

import numpy as np

from nnunetv2_transrender.imaging.channels import is_adc_channel, is_trace_channel
from nnunetv2_transrender.imaging.formats import get_header_path, get_image_stem
from nnunetv2_transrender.imaging.modality import MAX_UNWEIGHTED_B_VALUE
from nnunetv2_transrender.imaging.volume import ImageError, Volume, VolumeStack

TARGET_B_VALUE = 1000
SHELL_TOLERANCE = 0.1  # relative deviation of reported b-values within one shell


class BValueError(ImageError):
    """Raised when a `.bval` file is malformed or does not match the number of volumes in its image."""


def get_bval_path(image: Path) -> Path:
    """Return the expected path of the `.bval` sidecar of an image file or DICOM directory."""
    return image.parent / f"{get_image_stem(get_header_path(image).name) or image.name}.bval"


def find_bval_file(image: Path) -> Path | None:
    """Return the existing `.bval`, `.bvals` or `.BVAL` sidecar of `image`, or None."""
    files = (get_bval_path(image).with_suffix(suffix) for suffix in (".bval", ".bvals", ".BVAL"))
    return next((file for file in files if file.is_file()), None)


def find_inherited_bval_file(series: Path) -> Path | None:
    """Return the `.bval` file that applies to `series` under the BIDS inheritance principle, or None."""
    entities = set(get_image_stem(series.name).split("_"))
    for directory in series.absolute().parents[:4] if series.name.startswith("sub-") else ():
        if files := [file for file in directory.glob("*dwi.bval") if entities.issuperset(file.stem.split("_"))]:
            return max(files, key=lambda file: len(file.name))
        if (directory / "dataset_description.json").exists():
            break
    return None


def read_b_values(file: Path, volume_count: int) -> np.ndarray:
    """Read a `.bval` file. Raises `BValueError` unless it contains `volume_count` non-negative numbers."""
    try:
        values = np.array(file.read_text(encoding="utf-8-sig").replace(",", " ").split(), float)
    except ValueError:
        raise BValueError(f"{file.name} contains non-numeric b-values") from None
    if len(values) != volume_count or not (values >= 0).all():
        raise BValueError(f"{file.name} needs a b-value >= 0 for each of {volume_count} volumes, found {len(values)}")
    return values


def compute_diffusion_map(stack: VolumeStack, b_values: np.ndarray, channel: str) -> Volume:
    """Compute the ADC in mm²/s if `channel` names one, otherwise the trace image, from the shell nearest b=1000.

    Raises `ImageError` if `channel` names another modality, or `b_values` lacks a required shell.
    """
    if channel and not is_adc_channel(channel) and not is_trace_channel(channel):
        raise ImageError(f"a diffusion series provides the channels dwi and adc, not {channel}")
    weighted = b_values[b_values > MAX_UNWEIGHTED_B_VALUE]
    if not len(weighted):
        raise ImageError(f"the diffusion series has no b-value above {MAX_UNWEIGHTED_B_VALUE}")
    nearest_b_value = weighted[np.abs(weighted - TARGET_B_VALUE).argmin()]
    shell = np.abs(b_values - nearest_b_value) <= SHELL_TOLERANCE * nearest_b_value
    shell_b_value = b_values[shell].mean()
    trace = _compute_geometric_mean(stack.voxels, shell)
    if not is_adc_channel(channel):
        repair = f"took the trace of {shell.sum()} volumes at b={shell_b_value:.0f}"
        return stack.first_volume.with_repair(repair, voxels=trace)

    unweighted = b_values <= MAX_UNWEIGHTED_B_VALUE
    if not unweighted.any():
        raise ImageError("the ADC needs a volume at b=0, and the diffusion series has none")
    baselines = stack.voxels[..., unweighted]
    baseline = baselines.sum(axis=3, dtype=np.float32) / np.count_nonzero(baselines, axis=3).clip(1).astype(np.float32)
    attenuation = np.divide(baseline, trace, out=np.ones_like(trace), where=(trace > 0) & (baseline > trace))
    adc = np.log(attenuation) / np.float32(shell_b_value - b_values[unweighted].mean())
    return stack.first_volume.with_repair(f"computed the ADC from b=0 and b={shell_b_value:.0f}", voxels=adc)


def _compute_geometric_mean(voxels: np.ndarray, selected: np.ndarray) -> np.ndarray:
    """Return the geometric mean of the `selected` volumes, which is independent of fibre orientation.

    Non-positive values are excluded per voxel, since a single zero would make the mean zero.
    """
    log_sum = np.zeros_like(voxels[..., 0], np.float64)
    counts = np.zeros_like(log_sum, np.int32)
    for index in np.flatnonzero(selected):  # one volume at a time, to limit memory use
        has_signal = voxels[..., index] > 0
        log_sum += np.log(np.where(has_signal, voxels[..., index], 1), dtype=np.float64)
        counts += has_signal
    return np.where(counts > 0, np.exp(log_sum / counts.clip(1)), 0).astype(np.float32)
