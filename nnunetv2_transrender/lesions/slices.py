"""Slices through a case's lesions: montages for figures, and the stack that a page's viewer scrolls through."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from nibabel.affines import apply_affine
from PIL import Image
from pydantic import BaseModel

from nnunetv2_transrender.imaging.grid import (
    AXIAL,
    CORONAL,
    PLANES,
    SAGITTAL,
    compute_bounding_box,
    compute_slice_areas,
    crop_volume,
)
from nnunetv2_transrender.imaging.overlay import (
    BLUE,
    GREEN,
    LESION_COLOUR,
    PINK,
    SKY_BLUE,
    VERMILION,
    YELLOW,
    Colour,
    MaskLayer,
    add_caption,
    compute_tissue_window,
    draw_overlay,
    get_side_labels,
    orient_for_display,
    tile_images,
)
from nnunetv2_transrender.imaging.volume import Volume
from nnunetv2_transrender.lesions.components import Components
from nnunetv2_transrender.network.strides import RENDER_STRIDES
from nnunetv2_transrender.reports.figures import encode_data_uri, find_head_box

LABEL_COLOURS: tuple[Colour, ...] = (LESION_COLOUR, SKY_BLUE, YELLOW, GREEN, PINK, BLUE, VERMILION)
PANEL_COUNT = len(RENDER_STRIDES)
PANEL_SIZE, THUMBNAIL_SIZE, MAX_VIEWER_SIZE = 300, 84, 512  # pixels along a side
MAX_SPACING_FOR_THREE_PLANES_MM = 3.0
MAX_ZOOM_ML, ZOOM_WIDTH_MM = 2, 48  # lesions below this volume are magnified to this field of view

IntensityWindow = tuple[float, float]


class SlicePosition(NamedTuple):
    """The position of a slice in a volume in RAS order."""

    axis: int
    slice_index: int


class ViewerSlice(BaseModel):
    """One slice of a `SliceStack`. The field names are stored JSON keys."""

    caption: str
    images: list[str]  # a data URI per channel
    shapes: list[str]  # an SVG path per colour, which covers its voxels


class SliceStack(BaseModel):
    """The data of a case page's slice viewer. The field names are stored JSON keys."""

    channels: list[str]
    colours: list[Colour]
    size: tuple[int, int]  # width and height in voxels
    aspect: float  # width over height in millimetres
    sides: str  # the orientation letters at the left and right edges
    slices: list[ViewerSlice]
    first_shown: int  # an index into `slices`


class SliceRenderer:
    """Draws slices of `scans` through the boolean array `lesion`, cropped to the head. All are in RAS order."""

    def __init__(self, scans: Mapping[str, Volume], lesion: np.ndarray, window: IntensityWindow | None = None) -> None:
        self._scans, self._lesion, self._window = scans, lesion, window
        self._first_channel, self._grid = next(iter(scans.items()))
        self._lesion_box, self._head_box = compute_bounding_box(lesion), find_head_box(self._grid, lesion)
        spacing = np.array(self._grid.spacing)
        self._is_thin = spacing.max() <= MAX_SPACING_FOR_THREE_PLANES_MM + 1e-3
        self.axis = AXIAL if self._is_thin or spacing[AXIAL] > 0.99 * spacing.max() else int(spacing.argmax())

    def draw_thumbnail(self, layers: Sequence[MaskLayer], fill: float) -> Image.Image:
        """Draw `layers` with opacity `fill` on the first channel's slice with the largest lesion area."""
        return self._draw_slice(self._first_channel, self._find_max_area_slice(self.axis), layers, fill, THUMBNAIL_SIZE)

    def draw_montage(self, layers: Sequence[MaskLayer], fill: float = 0) -> Image.Image:
        """Draw a row of panels per channel: three planes if slices are thin, and otherwise the acquired plane."""
        other_planes = [self._find_max_area_slice(axis) for axis in (CORONAL, SAGITTAL) if self._is_thin]
        positions = self._select_slices(self.axis, PANEL_COUNT - len(other_planes)) + other_planes
        rows = [[self._draw_panel(name, position, layers, fill) for position in positions] for name in self._scans]
        return tile_images(rows, PANEL_COUNT)

    def draw_points(self, bits: np.ndarray) -> Image.Image:
        """Draw a panel per render, coarse to fine, as in the paper's Figure 5. Bit i of `bits` marks render i."""
        position = self._find_max_area_slice(self.axis)
        panels = [
            self._draw_panel(self._first_channel, position, [(bits & (1 << bit), SKY_BLUE)], 0.45, f"stride {stride}")
            for bit, stride in enumerate(RENDER_STRIDES)
        ]
        return tile_images([panels])

    def draw_zooms(self, components: Components, layers: Sequence[MaskLayer]) -> Image.Image | None:
        """Draw a magnified panel per channel for each of the largest lesions below `MAX_ZOOM_ML`, or return None."""
        small = [index for index, lesion in enumerate(components.lesions) if lesion.volume_ml < MAX_ZOOM_ML]
        columns = [
            self._draw_zoom(components.indices[components.lesion_indices == index], f"lesion {index + 1}", layers)
            for index in small[:PANEL_COUNT]
        ]
        if not columns:
            return None
        panels = list(chain(*columns))
        return tile_images([panels] if len(panels) <= PANEL_COUNT else list(zip(*columns, strict=True)))

    def build_stack(self, layers: Sequence[MaskLayer], indices: Iterable[int] | None = None) -> SliceStack:
        """Encode the slices at `indices` (default: all). Each channel has one window, so its slices are comparable."""
        axis, scans = self.axis, list(self._scans.values())
        length, initial_index = self._grid.voxels.shape[axis], self._find_max_area_slice(axis).slice_index
        indices = sorted({*(range(length) if indices is None else indices), initial_index})
        windows = [self._window or compute_tissue_window(scan.voxels[self._head_box][::2, ::2]) for scan in scans]

        def extract_plane(voxels: np.ndarray, index: int) -> np.ndarray:
            return orient_for_display(voxels[self._get_slice_box(SlicePosition(axis, index))].squeeze(axis))

        def encode_slice(index: int) -> ViewerSlice:
            coordinate = self._format_coordinate(SlicePosition(axis, index))
            return ViewerSlice(
                caption=f"{PLANES[axis].capitalize()} slice {index + 1} of {length}, {coordinate}",
                images=list(map(_encode_plane, (extract_plane(scan.voxels, index) for scan in scans), windows)),
                shapes=[_encode_svg_path(extract_plane(mask, index)) for mask, _ in layers],
            )

        height, width = extract_plane(self._grid.voxels, 0).shape
        column_mm, row_mm = np.delete(self._grid.spacing, axis)
        return SliceStack(
            channels=list(self._scans),
            colours=[colour for _, colour in layers],
            size=(width, height),
            aspect=round(width * column_mm / (height * row_mm), 4),
            sides=get_side_labels(axis),
            slices=list(map(encode_slice, indices)),
            first_shown=indices.index(initial_index),
        )

    def _draw_zoom(self, indices: np.ndarray, title: str, layers: Sequence[MaskLayer]) -> list[Image.Image]:
        """Draw a panel per channel, centred on the largest slice of the lesion whose voxels have (N, 3) `indices`."""
        position = SlicePosition(self.axis, int(np.bincount(indices[:, self.axis]).argmax()))
        centre = indices[indices[:, self.axis] == position.slice_index].mean(axis=0)
        lengths = np.clip(np.round(ZOOM_WIDTH_MM / np.array(self._grid.spacing)), 1, self._lesion.shape).astype(int)
        lengths[self.axis] = 1
        starts = np.clip(np.round(centre - (lengths - 1) / 2), 0, self._lesion.shape - lengths).astype(int)
        box, panels = tuple(map(slice, starts, starts + lengths)), []
        for channel, scan in self._scans.items():
            window = compute_tissue_window(scan.voxels[self._get_slice_box(position)])  # that of the whole slice
            image = self._draw_box(channel, box, layers, 0, PANEL_SIZE, window, self.axis)
            caption = ", ".join(filter(None, (title, channel, f"slice {position.slice_index + 1}")))
            panels.append(add_caption(image, caption))
        return panels

    def _find_max_area_slice(self, axis: int) -> SlicePosition:
        return self._select_slices(axis, 1)[0]

    def _select_slices(self, axis: int, count: int) -> list[SlicePosition]:
        """Select up to `count` slices across the lesions, including the largest, or across the head if it has none."""
        areas = compute_slice_areas(self._lesion[self._lesion_box], axis)
        if not areas.any():
            head = range(self._lesion.shape[axis])[self._head_box[axis]]
            return [SlicePosition(axis, head[len(head) * step // (count + 1)]) for step in range(1, count + 1)]
        max_area_index = int(areas.argmax())
        chunks = [chunk for chunk in np.array_split(np.flatnonzero(areas), count) if len(chunk)]
        selected = (max_area_index if max_area_index in chunk else chunk[len(chunk) // 2] for chunk in chunks)
        return [SlicePosition(axis, self._lesion_box[axis].start + index) for index in selected]

    def _get_slice_box(self, position: SlicePosition) -> tuple[slice, ...]:
        """Return the head's bounding box, reduced to the one slice at `position`."""
        axis, index = position
        return (*self._head_box[:axis], slice(index, index + 1), *self._head_box[axis + 1 :])

    def _format_coordinate(self, position: SlicePosition) -> str:
        """Format the world coordinate of the slice's centre, as in "z = 12 mm"."""
        section = crop_volume(self._grid, self._get_slice_box(position))
        centre = apply_affine(section.affine, (np.array(section.voxels.shape) - 1) / 2)
        return f"{'xyz'[position.axis]} = {round(centre[position.axis])} mm"

    def _draw_panel(
        self, channel: str, position: SlicePosition, layers: Sequence[MaskLayer], fill: float, title: str = ""
    ) -> Image.Image:
        """Draw one slice, captioned with `title` (default: `channel`) and its world coordinate."""
        image = self._draw_slice(channel, position, layers, fill, PANEL_SIZE)
        return add_caption(image, ", ".join(filter(None, (title or channel, self._format_coordinate(position)))))

    def _draw_slice(
        self, channel: str, position: SlicePosition, layers: Sequence[MaskLayer], fill: float, size: int
    ) -> Image.Image:
        return self._draw_box(channel, self._get_slice_box(position), layers, fill, size, self._window, position.axis)

    def _draw_box(
        self,
        channel: str,
        box: tuple[slice, ...],
        layers: Sequence[MaskLayer],
        fill: float,
        size: int,
        window: IntensityWindow | None,
        axis: int,
    ) -> Image.Image:
        """Draw the part of `channel` in `box`, which is one slice thick along `axis`."""
        scan, cropped = crop_volume(self._scans[channel], box), [(mask[box], colour) for mask, colour in layers]
        return draw_overlay(scan.voxels, cropped, scan.spacing, index=0, axis=axis, size=size, fill=fill, window=window)


def get_label_colour(label: int) -> Colour:
    """Return the outline colour of `label`, cycling through `LABEL_COLOURS` from label 1."""
    return LABEL_COLOURS[(label - 1) % len(LABEL_COLOURS)]


def build_colour_layers(mask: np.ndarray, labels: Collection[int]) -> list[MaskLayer]:
    """Split a label map into a boolean layer per colour, so that memory does not grow with the number of `labels`."""
    layers: dict[Colour, np.ndarray] = {}
    box = compute_bounding_box(mask)
    for label in sorted(labels):
        if (colour := get_label_colour(label)) not in layers:
            layers[colour] = np.zeros_like(mask, bool)
        layers[colour][box] |= mask[box] == label
    return [(voxels, colour) for colour, voxels in layers.items()]


def _encode_plane(plane: np.ndarray, window: IntensityWindow) -> str:
    """Encode a 2D array as a greyscale data URI, mapping `window` to 0–255."""
    image = Image.fromarray(np.interp(np.nan_to_num(plane), window, (0, 255)).astype(np.uint8))
    image.thumbnail((MAX_VIEWER_SIZE, MAX_VIEWER_SIZE))
    return encode_data_uri(image)


def _encode_svg_path(mask: np.ndarray) -> str:
    """Encode a 2D boolean mask as an SVG path, with a rectangle for each run of pixels in a row."""
    rows, edges = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
    runs = zip(rows[::2].tolist(), edges[::2].tolist(), edges[1::2].tolist(), strict=True)
    return "".join(f"M{start} {row}H{stop}v1H{start}z" for row, start, stop in runs)
