"""Rendering of slices with mask overlays in radiological convention: the patient's left is on the right.

Volumes are (X, Y, Z) in RAS order: indices increase towards right, anterior and superior. A slice along one axis keeps
the other two in that order.
"""

from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nnunetv2_transrender.imaging.grid import AXIAL, SAGITTAL, compute_slice_areas

Colour = tuple[int, int, int]
MaskLayer = tuple[np.ndarray, Colour]

# From Okabe and Ito's palette for colour-blind readers.
YELLOW: Colour = (240, 228, 66)
SKY_BLUE: Colour = (86, 180, 233)
VERMILION: Colour = (213, 94, 0)
GREEN: Colour = (0, 158, 115)
PINK: Colour = (204, 121, 167)
BLUE: Colour = (0, 114, 178)
ORANGE: Colour = (230, 159, 0)
LESION_COLOUR = ORANGE  # the most visible on both bright and dark tissue

WINDOW_PERCENTILES = (0.5, 99.8)
CAPTION_HEIGHT = 26
_DIMMED_WHITE = 190  # under filled masks, so that a yellow one shows on a bright lesion
_GAP_PIXELS = 4
_FONT_SIZES = range(17, 11, -1)


def find_max_area_slice(mask: np.ndarray, axis: int = AXIAL) -> int:
    """Return the index along `axis` of the slice with the most foreground, or the middle index if `mask` is empty."""
    areas = compute_slice_areas(mask, axis)
    return int(areas.argmax()) if areas.any() else len(areas) // 2


def draw_overlay(
    image: np.ndarray,
    layers: Sequence[MaskLayer],
    spacing: Sequence[float] | np.ndarray,
    *,
    index: int,
    axis: int = AXIAL,
    size: int = 320,
    fill: float = 0,
    window: tuple[float, float] | None = None,
    nested: bool = False,
) -> Image.Image:
    """Draw slice `index` of `image` along `axis` at true aspect ratio on a black square of `size` pixels.

    `layers` are (mask, colour) pairs on the grid of `image`; later layers cover earlier ones. Masks are outlined, or
    filled with opacity `fill` if that is nonzero. `window` is the intensity range from black to white, by default
    computed from the slice. `nested` widens earlier outlines, so that coinciding ones stay visible.
    """
    slicer = (slice(None),) * axis + (index,)
    extent = np.delete(np.multiply(image.shape, spacing), axis)
    width, height = (max(1, round(side)) for side in extent * size / extent.max())
    plane = np.nan_to_num(image[slicer].astype(np.float32), posinf=0, neginf=0)
    white = _DIMMED_WHITE if fill else 255
    grey = _convert_to_pil(np.interp(plane, window or compute_tissue_window(plane), (0, white)))
    grey = grey.resize((width, height), Image.Resampling.BILINEAR).convert("RGB")
    overlay = grey.copy()
    for layer_index, (mask, colour) in enumerate(layers):
        # A box filter, unlike nearest neighbour, keeps a one-voxel lesion when the slice shrinks.
        inside = np.asarray(_convert_to_pil(np.where(mask[slicer], 255, 0)).resize(grey.size, Image.Resampling.BOX)) > 0
        if fill:
            overlay.paste(Image.blend(grey, Image.new("RGB", grey.size, colour), fill), mask=Image.fromarray(inside))
        else:
            line_width = max(1, round(size / 180)) * (len(layers) - layer_index if nested else 1)
            overlay.paste(colour, mask=Image.fromarray(_compute_outer_contour(inside, line_width)))

    square = Image.new("RGB", (size, size))
    square.paste(overlay, ((size - width) // 2, (size - height) // 2))
    _draw_side_labels(square, get_side_labels(axis))
    return square


def add_caption(image: Image.Image, text: str) -> Image.Image:
    """Return `image` below a title bar. Long `text` is set in a smaller font, and then shortened in the middle."""
    max_width = image.width - 8
    fonts = map(_load_font, _FONT_SIZES)
    font = next((font for font in fonts if font.getlength(text) <= max_width), _load_font(_FONT_SIZES[-1]))
    caption, end_length = text, min(len(text), max_width) // 2
    while end_length and font.getlength(caption) > max_width:
        caption, end_length = f"{text[:end_length]}...{text[-end_length:]}", end_length - 1
    canvas = Image.new("RGB", (image.width, CAPTION_HEIGHT + image.height))
    canvas.paste(image, (0, CAPTION_HEIGHT))
    ImageDraw.Draw(canvas).text((image.width / 2, CAPTION_HEIGHT / 2), " ".join(caption.split()), "white", font, "mm")
    return canvas


def orient_for_display(plane: np.ndarray) -> np.ndarray:
    """Convert a 2D slice of a RAS volume to pixel rows, starting at the top left."""
    return plane.T[::-1, ::-1]


def get_side_labels(axis: int) -> str:
    """Return the anatomical direction codes at the left and right edges of a slice along `axis`."""
    return "AP" if axis == SAGITTAL else "RL"


def tile_images(rows: Sequence[Sequence[Image.Image]], min_columns: int = 1) -> Image.Image:
    """Tile `rows` of equally sized images into a grid that is at least `min_columns` wide."""
    width, height = (side + _GAP_PIXELS for side in rows[0][0].size)
    column_count = max(min_columns, *map(len, rows))
    grid = Image.new("RGB", (width * column_count - _GAP_PIXELS, height * len(rows) - _GAP_PIXELS), "white")
    for row, images in enumerate(rows):
        for column, image in enumerate(images):
            grid.paste(image, (column * width, row * height))
    return grid


def compute_tissue_window(voxels: np.ndarray) -> tuple[float, float]:
    """Return the (low, high) display window, excluding the constant background of a skull-stripped scan."""
    background = float(voxels.min())
    tissue = voxels[voxels > background]
    if tissue.size == 0:
        return background, np.inf
    low, high = np.percentile(tissue, WINDOW_PERCENTILES)
    return (low if low < high else background), high


def _convert_to_pil(plane: np.ndarray) -> Image.Image:
    return Image.fromarray(orient_for_display(plane).astype(np.uint8))


def _compute_outer_contour(mask: np.ndarray, width: int) -> np.ndarray:
    """Return a contour of `width` pixels outside `mask`, so that it does not cover a small lesion."""
    dilated = mask.copy()
    for view in (dilated, dilated.T) * width:
        view[1:] |= view[:-1]
        view[:-1] |= view[1:]
    return dilated & ~mask


def _draw_side_labels(image: Image.Image, letters: str) -> None:
    font = _load_font(max(12, image.width // 20))
    margin = image.width // 50 + 1
    draw = ImageDraw.Draw(image)
    for letter, x, anchor in zip(letters, (margin, image.width - margin), ("lm", "rm"), strict=True):
        draw.text((x, image.height // 2), letter, "white", font, anchor, stroke_width=1, stroke_fill="black")


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load Matplotlib's DejaVu Sans, since Pillow's default font lacks characters such as β and ü."""
    package = Path(cast(ModuleSpec, find_spec("matplotlib")).origin or "").parent  # importing it would be slow
    return ImageFont.truetype(package / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)
