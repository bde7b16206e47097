"""Lesion location: the side, and the affected territories of an atlas."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from nnunetv2_transrender.imaging.grid import crop_to_foreground, reorient_to_ras
from nnunetv2_transrender.imaging.io import read_scan, read_volume
from nnunetv2_transrender.imaging.mask_values import convert_to_labels, format_mask_values
from nnunetv2_transrender.imaging.overlay import compute_tissue_window
from nnunetv2_transrender.imaging.volume import ImageError, Volume, format_size, prefix_errors
from nnunetv2_transrender.lesions.components import Components
from nnunetv2_transrender.lesions.region_names import find_region_table, read_region_table

MAX_IDENTITY_DISPLACEMENT_MM = 4.0  # a scan on the atlas's grid is already aligned if registration moves it less
MIN_SIDE_FRACTION = 0.2  # lesions are bilateral if each side holds this fraction of their volume
MIDLINE_TOLERANCE_MM = 4.0  # voxels this near to a midline estimated without an atlas have no side

# The first and last voxel centres, in RAS millimetres, of the standard grids in MNI space.
_MNI_BOXES = (
    ((-90, -126, -72), (90, 90, 108)),  # FSL's MNI152, SPM's, Colin27 and MRIcron's
    ((-98, -134, -72), (98, 98, 116)),  # ICBM 2009a and b, as in ATLAS
    ((-96, -132, -78), (96, 96, 114)),  # ICBM 2009c
    ((-78, -112, -70), (78, 76, 85)),  # the output of SPM12's normalisation
    ((-78, -112, -50), (78, 76, 85)),  # and of earlier SPM versions
)
_MNI_CORNERS = [np.array(list(itertools.product(*zip(*box, strict=True)))) for box in _MNI_BOXES]


class RegistrationError(ImageError):
    """Raised when a case cannot be transformed into the atlas's space."""


@dataclass(frozen=True, slots=True)
class Territory:
    """The overlap of a case's lesions with one atlas region, or with all regions of one large artery."""

    region: int | None  # None for a large artery
    name: str
    volume_ml: float  # in the patient's space, as in volumes.csv
    fraction: float  # of the territory that the lesions cover


@dataclass(frozen=True)
class LesionLocation:
    """The distribution of a case's lesions over an atlas."""

    territories: tuple[Territory, ...]  # largest first
    arteries: tuple[Territory, ...]  # largest first; empty if the atlas's table groups no regions
    outside_ml: float  # in no region
    sides: list[str]  # as `find_sides` returns them; none if the atlas has no midline at x = 0
    lesion_territories: list[str]  # per lesion, the name of the region that holds most of it, or empty

    @property
    def side(self) -> str:
        """The side of the whole mask."""
        return next(iter(self.sides), "")


class Atlas:
    """A label map of `regions`, the table of their `names`, and a registration `template` in their space.

    `names` defaults to the table beside `regions`, and `template` to ICBM152 if `regions` is on an MNI grid. Raises
    ImageError for an empty atlas or an unnamed region. In all methods, `to_atlas` is the result of `register_case`.
    """

    def __init__(self, regions: Path, names: Path | None = None, template: Path | None = None) -> None:
        image, names = read_volume(regions), names or find_region_table(regions)
        self.files = regions.absolute(), names.absolute(), template.absolute() if template else None
        self._table = read_region_table(names)
        with prefix_errors(regions):
            label_map, present = convert_to_labels(image.voxels, known=range(2**16))
            if not present:
                raise ImageError("the atlas is empty")
            if unnamed := present - self._table.keys():
                raise ImageError(
                    f"the atlas contains {format_mask_values(sorted(unnamed))}, which {names} does not name"
                )
        self.regions = replace(image, voxels=label_map)
        self._region_sizes = _count_region_voxels(label_map)
        self._region_sizes.pop(0, 0)
        self._artery_sizes = self._sum_by_artery(self._region_sizes)
        self._sample_points = _get_world_points(Volume(label_map != 0, image.affine))[::7].copy()
        x = self._sample_points[:, 0]
        self._has_midline = _classify_side((x < 0).sum(), (x > 0).sum()) == "both"
        self._has_custom_template = template is not None
        is_mni = _matches_any_box(image, _MNI_CORNERS)
        self.template = read_scan(template) if template else _load_icbm152() if is_mni else None

    @cached_property
    def id(self) -> str:
        """A digest of the regions and the template, which keys cached registrations."""
        digest = hashlib.sha256(bytes(self._has_custom_template))
        for image in filter(None, (self.regions, self.template)):
            digest.update(image.affine.tobytes() + image.voxels.tobytes("F"))
        return digest.hexdigest()[:16]

    @property
    def region_names(self) -> dict[int, str]:
        """The name of each region in the image, by ascending number."""
        return {region: self._table[region].name for region in self._region_sizes}

    @property
    def artery_names(self) -> list[str]:
        """The large arteries to which the table assigns regions."""
        return list(self._artery_sizes)

    @cached_property
    def background(self) -> Volume:
        """A uint8 image on the atlas's grid to draw lesions on: the template, or else a shade of grey per region."""
        regions = self.regions.voxels
        if self.template is None:
            shades = np.where(regions, 70 + regions * 0.618 % 1 * 90, 0)
        else:
            voxels = _resample_nearest(self.template, self.regions.affine, regions.shape)
            shades = np.interp(voxels, (voxels.min(), compute_tissue_window(voxels)[1]), (0, 255))
        return Volume(np.asfortranarray(shades, np.uint8), self.regions.affine)

    def register_case(self, lesion: Volume, scan: Volume | None) -> np.ndarray | None:
        """Return the (4, 4) affine from the RAS points of `lesion` to the atlas's, or None if they already agree.

        Raises RegistrationError if registration fails, or if it is needed and `scan` or the template is missing.
        """
        in_space = is_in_same_space(lesion, list(filter(None, (self.regions, self.template))))
        if in_space and not (scan and self._has_custom_template):  # with a custom template, every scan is registered
            return None
        if self.template is None or scan is None:
            missing = [] if scan else ["its scan with --images"]
            missing += [] if self.template else ["a scan in the atlas's space with --template"]
            raise RegistrationError(
                f"its grid of {format_size(lesion.voxels.shape)} voxels is not known to lie in the atlas's space; "
                f"to register it, give `transrender report` {' and '.join(missing)}"
            )
        from nnunetv2_transrender.imaging.coregistration import fit_template  # most runs never need SimpleITK

        try:
            to_atlas = fit_template(self.template, scan, lesion)
        except ImageError as error:
            raise RegistrationError(f"registration failed: {error}") from None
        # If this fit confirms that the scan is aligned, keep the finer registration that aligned it.
        displacement = np.linalg.norm(apply_affine(to_atlas, self._sample_points) - self._sample_points, axis=1).mean()
        return None if in_space and displacement < MAX_IDENTITY_DISPLACEMENT_MM else to_atlas

    def locate_lesion(self, mask: Volume, to_atlas: np.ndarray | None) -> LesionLocation:
        """Assign each lesion voxel of the label map `mask` to the region at its centre, and total them."""
        components, transform = Components.from_mask(mask), np.eye(4) if to_atlas is None else to_atlas
        indices = apply_affine(np.linalg.solve(self.regions.affine, transform), components.points).T
        regions = ndimage.map_coordinates(self.regions.voxels, indices, order=0, mode="grid-constant")
        counts = _count_region_voxels(regions)
        outside_count = counts.pop(0, 0)
        scale = replace(mask, affine=transform @ mask.affine).voxel_ml / self.regions.voxel_ml

        def measure_territory(region: int | None, name: str, count: int, size: int) -> Territory:
            return Territory(region, name, count * mask.voxel_ml, min(1, count * scale / size))

        territories = tuple(
            measure_territory(region, self._table[region].name, count, self._region_sizes[region])
            for region, count in counts.most_common()
        )
        totals = self._sum_by_artery(counts).most_common()
        arteries = tuple(measure_territory(None, name, count, self._artery_sizes[name]) for name, count in totals)
        sides = find_sides(components, transform[0], tolerance_mm=0) if self._has_midline else []
        lesion_territories = self._find_main_regions(components, regions)
        return LesionLocation(territories, arteries, outside_count * mask.voxel_ml, sides, lesion_territories)

    def resample_regions(self, grid: Volume, to_atlas: np.ndarray) -> np.ndarray:
        """Return the region number of each voxel of a case's `grid`."""
        return _resample_nearest(self.regions, to_atlas @ grid.affine, grid.voxels.shape)

    def resample_mask(self, mask: Volume, to_atlas: np.ndarray | None) -> np.ndarray:
        """Resample a case's `mask` to the atlas's grid by nearest neighbour."""
        mask, voxels = _crop_and_transform(mask, to_atlas), np.zeros_like(self.regions.voxels, mask.voxels.dtype)
        corners = list(itertools.product(*((-0.5, length - 0.5) for length in mask.voxels.shape)))
        extent = apply_affine(np.linalg.solve(self.regions.affine, mask.affine), corners)
        start, stop = np.clip([np.floor(extent.min(axis=0)), extent.max(axis=0) + 1], 0, voxels.shape).astype(int)
        if (start < stop).all():
            box_affine = self.regions.affine @ from_matvec(np.eye(3), start)
            voxels[tuple(map(slice, start, stop))] = _resample_nearest(mask, box_affine, tuple(stop - start))
        return voxels

    def _find_main_regions(self, components: Components, regions: np.ndarray) -> list[str]:
        """Return for each lesion the name of the most frequent of its voxels' `regions`, or "" if all are 0."""
        names, stride = [""] * len(components.lesions), int(regions.max(initial=0)) + 1
        pairs = _count_region_voxels((components.lesion_indices * stride + regions)[regions != 0])
        for pair, _ in reversed(pairs.most_common()):
            names[pair // stride] = self._table[pair % stride].name
        return names

    def _sum_by_artery(self, counts_by_region: Counter[int]) -> Counter[str]:
        totals: Counter[str] = Counter()
        for region, count in counts_by_region.items():
            if artery := self._table[region].artery:
                totals[artery] += count
        return totals


def find_sides(
    components: Components, midline: np.ndarray | None, tolerance_mm: float = MIDLINE_TOLERANCE_MM
) -> list[str]:
    """Return "left", "right" or "both" for the whole mask, and then for each lesion.

    `midline` is a plane as `find_midline` returns it. A side is "" without one, or if most voxels are within a nonzero
    `tolerance_mm` of it.
    """
    if midline is None:
        return [""] * (1 + len(components.lesions))
    offsets = components.points @ midline[:3] + midline[3]
    selections = (offsets < -tolerance_mm, offsets > tolerance_mm, np.ones_like(offsets))
    return [
        _classify_side(left, right) if total and (left + right > total / 2 or not tolerance_mm) else ""
        for left, right, total in zip(*(components.sum_by_lesion(each).tolist() for each in selections), strict=True)
    ]


def is_in_same_space(image: Volume, grids: Sequence[Volume]) -> bool:
    """Return whether `image` has the field of view of one of `grids`, or both have a standard MNI field of view."""
    is_mni = any(_matches_any_box(grid, _MNI_CORNERS) for grid in grids)
    return _matches_any_box(image, [*map(_get_world_corners, grids), *(_MNI_CORNERS if is_mni else [])])


def _load_icbm152() -> Volume:
    from nilearn.datasets import load_mni152_template  # it is slow to import

    image = load_mni152_template()
    return Volume(image.get_fdata(dtype=np.float32), image.affine)


def _count_region_voxels(regions: np.ndarray) -> Counter[int]:
    return Counter(dict(zip(*(column.tolist() for column in np.unique(regions, return_counts=True)), strict=True)))


def _crop_and_transform(mask: Volume, to_atlas: np.ndarray | None) -> Volume:
    """Crop `mask` to its foreground, and compose its affine with `to_atlas` without resampling."""
    mask = crop_to_foreground(mask)
    return mask if to_atlas is None else Volume(mask.voxels, to_atlas @ mask.affine)


def _resample_nearest(source: Volume, affine: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resample `source` to the grid of `affine` and `shape` by nearest neighbour, with zeros outside it."""
    to_source = np.linalg.solve(source.affine, affine)
    return ndimage.affine_transform(source.voxels, to_source, output_shape=shape, order=0, mode="grid-constant")


def _get_world_points(mask: Volume) -> np.ndarray:
    """Return the (N, 3) world coordinates of the nonzero voxels of `mask`."""
    return apply_affine(mask.affine, np.argwhere(mask.voxels))


def _classify_side(left_count: float, right_count: float) -> str:
    """Return "left", "right" or "both" for the numbers of voxels on each side of the midline."""
    if min(left_count, right_count) < MIN_SIDE_FRACTION * (left_count + right_count):
        return "left" if left_count > right_count else "right"
    return "both"


def _matches_any_box(image: Volume, boxes: Sequence[np.ndarray]) -> bool:
    """Return whether the corners of `image` equal one of the (8, 3) `boxes` to within a voxel."""
    # Tools differ on whether a box ends at its voxels' centres or their edges.
    corners, tolerance = _get_world_corners(image), np.array(reorient_to_ras(image).spacing) + 1e-3
    return any((np.abs(corners - box) <= tolerance).all() for box in boxes)


def _get_world_corners(image: Volume) -> np.ndarray:
    image = reorient_to_ras(image)
    return apply_affine(image.affine, list(itertools.product(*((0, length - 1) for length in image.voxels.shape))))
