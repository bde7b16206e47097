"""Contact sheets: pages of overlay thumbnails, for spotting misaligned masks and channels."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import Image

from nnunetv2_transrender.imaging.grid import reorient_to_ras
from nnunetv2_transrender.imaging.overlay import (
    LESION_COLOUR,
    add_caption,
    draw_overlay,
    find_max_area_slice,
    tile_images,
)
from nnunetv2_transrender.imaging.volume import Volume

CONTACT_SHEET_DIRECTORY = "contact_sheets"
TILE_PIXELS = 192
TILES_PER_ROW = 8
ROWS_PER_SHEET = 6


def save_case_thumbnail(path: Path, name: str, images: Mapping[str, Volume], lesion: np.ndarray | None) -> None:
    """Save a captioned row with one tile per channel, at the slice where the mask `lesion` has its largest area."""
    reference = next(iter(images.values()))
    mask = reorient_to_ras(
        Volume(np.zeros_like(reference.voxels, dtype=bool) if lesion is None else lesion, reference.affine)
    )
    index = find_max_area_slice(mask.voxels)
    layers = [(mask.voxels, LESION_COLOUR)]
    channels = (reorient_to_ras(image).voxels for image in images.values())
    tiles = [draw_overlay(voxels, layers, mask.spacing, index=index, size=TILE_PIXELS) for voxels in channels]
    add_caption(tile_images([tiles]), f"{name}: {', '.join(images)}" if len(images) > 1 else name).save(path)


def save_contact_sheets(directory: Path, thumbnails: Sequence[Path], channel_count: int) -> None:
    """Create `directory`, and arrange the `thumbnails` in it as numbered PNG pages."""
    directory.mkdir()
    cases_per_row = max(1, TILES_PER_ROW // channel_count)
    cases_per_sheet = cases_per_row * ROWS_PER_SHEET
    for number, offset in enumerate(range(0, len(thumbnails), cases_per_sheet), start=1):
        with ExitStack() as stack:
            images = [stack.enter_context(Image.open(path)) for path in thumbnails[offset : offset + cases_per_sheet]]
            sheet = tile_images(
                [images[start : start + cases_per_row] for start in range(0, len(images), cases_per_row)]
            )
        sheet.save(directory / f"sheet_{number:03d}.png", compress_level=1)
