"""Everything that a report derives from a case's scans. It is cached, because a later run may have only the mask."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import BaseModel, ValidationError

from nnunetv2_transrender.imaging.grid import GridMismatchError, compute_slice_areas, match_grid, reorient_to_ras
from nnunetv2_transrender.imaging.midline import find_midline
from nnunetv2_transrender.imaging.overlay import GREEN, SKY_BLUE, Colour, MaskLayer
from nnunetv2_transrender.imaging.volume import Volume
from nnunetv2_transrender.lesions.adc import AdcMeasures, measure_adc
from nnunetv2_transrender.lesions.components import Components
from nnunetv2_transrender.lesions.slices import SliceRenderer, SliceStack, build_colour_layers
from nnunetv2_transrender.lesions.territories import Atlas, RegistrationError, find_sides
from nnunetv2_transrender.outputs.mask_directory import MaskProvenance
from nnunetv2_transrender.outputs.voxel_digest import VoxelDigest, compute_voxel_digest
from nnunetv2_transrender.reports.figures import encode_data_uri

FIGURE_KINDS = ("overlay", "zoom", "brain", "atlas", "points")
BACKGROUND_WINDOW = (0, 400)  # dim, so that the masks stand out
_BLANK_GREY = 80

Figures = dict[str, Image.Image]  # by kind


@dataclass(frozen=True)
class CaseImages:
    """A case's label map and scans, on one grid in RAS order. `scans` may be empty."""

    mask: Volume
    scans: dict[str, Volume]
    points: Volume | None  # bit i is set where render i, coarse to fine, re-predicted the voxel's cell
    brain: Volume | None  # the mask used for skull stripping

    @classmethod
    def from_volumes(
        cls, mask: Volume, scans: Mapping[str, Volume], points: Volume | None = None, brain: Volume | None = None
    ) -> "CaseImages":
        """Reorient all volumes to RAS. Raises GridMismatchError if one is not on the grid of `mask`."""
        channels = {name: reorient_to_ras(match_grid(scan, mask)) for name, scan in scans.items()}
        points, brain = (reorient_to_ras(match_grid(image, mask)) if image else None for image in (points, brain))
        return cls(reorient_to_ras(mask), channels, points, brain)

    @cached_property
    def lesion(self) -> Volume:
        """The boolean union of all labels."""
        return replace(self.mask, voxels=self.mask.voxels != 0)

    @cached_property
    def components(self) -> Components:
        """The lesions of `mask`."""
        return Components.from_mask(self.mask)

    @cached_property
    def voxel_digest(self) -> VoxelDigest:
        """The digest of `mask`, which is independent of its file's format and padding."""
        return compute_voxel_digest(self.mask)

    @cached_property
    def primary_scan(self) -> Volume | None:
        """The first channel, skull-stripped if there is a brain mask."""
        scan = next(iter(self.scans.values()), None)
        return replace(scan, voxels=np.where(self.brain.voxels, scan.voxels, 0)) if scan and self.brain else scan


class CaseView(BaseModel):
    """A case's rendered slices, side, ADC and registration. The field names are the keys of cases/CASE.json."""

    version: str  # the digest of the mask file
    voxels: VoxelDigest | None = None
    scan_key: str = ""  # see `compute_scan_key`
    stack: SliceStack
    thumbnail: str  # a data URI
    pictures: list[str]  # the `FIGURE_KINDS` that the case has
    side: str
    lesion_sides: list[str] = []
    adc: list[AdcMeasures] = []  # as `measure_adc` returns them
    adc_unit: str = ""
    is_complete: bool = False  # every measure was taken from the scans
    midline: list[float] | None = None
    atlas: str = ""  # the `Atlas.id` for which `fit` is valid
    fit: list[list[float]] | None = None
    failure: str = ""  # why registration failed

    @classmethod
    def read_cache(cls, file: Path) -> "CaseView | None":
        """Read a cached view. Returns None if `file` is missing or invalid."""
        with suppress(FileNotFoundError, ValidationError):
            return cls.model_validate_json(file.read_bytes())
        return None

    @property
    def to_atlas(self) -> np.ndarray | None:
        """The (4, 4) affine from the case's world coordinates to the atlas's, if the case was registered."""
        return None if self.fit is None else np.array(self.fit)

    def has_same_scans(self, provenance: MaskProvenance | None, mask_digest: str) -> bool:
        """Return whether the view is of the scans from which a mask, perhaps since corrected, was predicted."""
        if self.scan_key:
            return self.scan_key == compute_scan_key(provenance)
        return self.version in (mask_digest, *(provenance.files.values() if provenance else ()))

    def has_same_mask(self, images: CaseImages, mask_digest: str) -> bool:
        """Return whether the view shows the mask of `images`, whose file has `mask_digest`."""
        return self.voxels.matches(images.voxel_digest) if self.voxels else self.version == mask_digest


def compute_scan_key(provenance: MaskProvenance | None) -> str:
    """Return a digest of the scans from which a mask was predicted, or "" if they are unknown."""
    if not (provenance and provenance.scans):
        return ""
    return hashlib.sha256(repr((provenance.scans, provenance.source)).encode()).hexdigest()[:32]


def draw_view(images: CaseImages, atlas: Atlas | None, previous: CaseView | None) -> tuple[CaseView, Figures]:
    """Draw and measure a case. Only the midline and the registration come from `previous`, a view of the same scans."""
    lesion, components, layers = images.lesion, images.components, _build_layers(images)
    if images.scans:
        renderer, fill, indices = SliceRenderer(images.scans, lesion.voxels), 0, None
    else:  # no tissue can be hidden by a filled mask, and slices without a lesion show nothing
        renderer, fill = SliceRenderer(_make_placeholder_scan(lesion, atlas), lesion.voxels, BACKGROUND_WINDOW), 1
        indices = np.flatnonzero(compute_slice_areas(lesion.voxels, renderer.axis)).tolist()
    figures = {"overlay": renderer.draw_montage(layers, fill)}
    if images.scans and (zooms := renderer.draw_zooms(components, layers)):
        figures["zoom"] = zooms
    if images.points:
        figures["points"] = renderer.draw_points(images.points.voxels.astype(np.uint8))
    if images.brain:
        figures["brain"] = _draw_boundary(images, images.brain.voxels, GREEN, layers)

    midline = np.array(previous.midline) if previous and previous.midline else None
    if images.primary_scan and components.lesions:
        midline = find_midline(images.primary_scan, lesion.voxels)
    side, *lesion_sides = find_sides(components, midline)
    adc_unit, adc = measure_adc(images.scans, images.brain, components, midline)
    view = CaseView(
        version="",
        stack=renderer.build_stack(layers, indices),
        thumbnail=encode_data_uri(renderer.draw_thumbnail(layers, fill)),
        pictures=list(figures),
        side=side,
        lesion_sides=lesion_sides,
        adc=adc,
        adc_unit=adc_unit,
        is_complete=bool(images.scans),
        midline=None if midline is None else midline.tolist(),
    )
    if previous:
        view.atlas, view.fit = previous.atlas, previous.fit
        view.pictures += [kind for kind in previous.pictures if kind == "points" and kind not in figures]
    return view, figures


def register_view(view: CaseView, images: CaseImages, atlas: Atlas) -> Figures:
    """Register the case to `atlas` unless `view` already is, and update `view`. A failure sets `view.failure`."""
    if view.atlas != atlas.id:
        view.pictures = [kind for kind in view.pictures if kind != "atlas"]
        view.atlas, view.fit, view.failure = "", None, ""
        try:
            to_atlas = atlas.register_case(images.lesion, images.primary_scan)
        except RegistrationError as error:
            view.failure = str(error)
            return {}
        view.atlas, view.fit = atlas.id, None if to_atlas is None else to_atlas.tolist()
    if view.to_atlas is None or not images.scans:
        return {}
    view.pictures.append("atlas")
    inside_atlas = atlas.resample_regions(images.mask, view.to_atlas) != 0
    return {"atlas": _draw_boundary(images, inside_atlas, SKY_BLUE, _build_layers(images))}


def _build_layers(images: CaseImages) -> list[MaskLayer]:
    return build_colour_layers(images.mask.voxels, {lesion.label for lesion in images.components.lesions})


def _make_placeholder_scan(lesion: Volume, atlas: Atlas | None) -> dict[str, Volume]:
    """Return one named channel for a mask without scans: the atlas's background if their grids match, or else grey."""
    if atlas:
        with suppress(GridMismatchError):
            return {"template" if atlas.template else "atlas": match_grid(atlas.background, lesion)}
    return {"no scan": replace(lesion, voxels=np.full_like(lesion.voxels, _BLANK_GREY, np.uint8))}


def _draw_boundary(images: CaseImages, region: np.ndarray, colour: Colour, layers: list[MaskLayer]) -> Image.Image:
    """Draw a montage of the first channel with the outlines of the boolean array `region` and of `layers`."""
    return SliceRenderer({"": next(iter(images.scans.values()))}, region).draw_montage([(region, colour), *layers])
