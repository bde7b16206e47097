"""Cropping, saving and embedding of the raster figures in reports."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image

from nnunetv2_transrender.imaging.grid import compute_bounding_box
from nnunetv2_transrender.imaging.volume import Volume

HEAD_MARGIN_MM = 10  # leaves room for an outline and the orientation letters


def find_head_box(scan: Volume, mask: np.ndarray) -> tuple[slice, ...]:
    """Return the padded bounding box of `mask` and all voxels above the mean of `scan`; its stops are not clipped."""
    bright = scan.voxels > scan.voxels.mean()
    box = compute_bounding_box(bright, mask) if bright.any() else [slice(0, length) for length in mask.shape]
    margins = np.ceil(HEAD_MARGIN_MM / np.array(scan.spacing)).astype(int)
    return tuple(slice(max(0, side.start - pad), side.stop + pad) for side, pad in zip(box, margins, strict=True))


def save_png(image: Image.Image, path: Path) -> Path:
    """Save `image` with the fastest compression, and return `path`."""
    image.save(path, compress_level=1)
    return path


def encode_data_uri(image: Path | Image.Image) -> str:
    """Encode an SVG file unchanged, or any other image or image file as JPEG, in a base64 data URI."""
    if isinstance(image, Image.Image):
        buffer = io.BytesIO()
        # A fifth of a PNG's size. Without chroma subsampling, a one-voxel lesion keeps its colour.
        # `optimize` is off: Pillow then needs the whole file to fit a guessed buffer, which a noisy image overflows.
        image.save(buffer, "JPEG", quality=90, subsampling=0)
        return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    if image.suffix == ".svg":
        return f"data:image/svg+xml;base64,{base64.b64encode(image.read_bytes()).decode()}"
    with Image.open(image) as opened:
        return encode_data_uri(opened.convert("RGB"))
