"""Resampling, rigid registration within a patient, and affine registration to a template, with SimpleITK.

Transforms maximise mutual information and are then validated. Images keep their RAS coordinates. ITK interprets them as
LPS, which is harmless because no ITK image leaves this module.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from nibabel.affines import apply_affine, from_matvec

from nnunetv2_transrender.imaging.grid import reorient_to_ras
from nnunetv2_transrender.imaging.itk import convert_to_itk
from nnunetv2_transrender.imaging.volume import ImageError, Volume

MIN_COVERAGE = 0.5  # fraction of the reference's foreground that must be in the other image's field of view


def resample_to_reference(volume: Volume, reference: Volume) -> Volume:
    """Resample `volume` to the grid of `reference` using their affines alone; see `warp_volume`."""
    return warp_volume(volume, reference, sitk.Transform()).with_repair("resampled to the first channel's grid")


def warp_volume(volume: Volume, reference: Volume, transform: sitk.Transform) -> Volume:
    """Resample `volume` linearly to the grid of `reference`, with 0 outside its field of view.

    `transform` maps points of `reference` to points of `volume`. Raises `ImageError` below `MIN_COVERAGE`.
    """
    warped = sitk.Resample(_cast_to_itk(volume), _cast_to_itk(reference), transform, sitk.sitkLinear, float("nan"))
    voxels = sitk.GetArrayFromImage(warped).T
    coverage = np.isfinite(voxels[reference.voxels > reference.voxels.mean()]).mean()
    if coverage < MIN_COVERAGE:
        raise ImageError(f"the image covers only {coverage:.0%} of the first channel")
    return Volume(np.nan_to_num(voxels, copy=False), reference.affine, repairs=volume.repairs)


def _cast_to_itk(volume: Volume) -> sitk.Image:
    """Convert `volume` to a float32 SimpleITK image in RAS coordinates."""
    return convert_to_itk(volume.voxels.astype(np.float32, copy=False), volume.affine)


PYRAMID_SPACINGS_MM = (8.0, 4.0, 2.0)
METRIC_SAMPLE_COUNT = 20_000
MIN_MUTUAL_INFORMATION = 0.1  # in nats; below this, two images are unrelated
MAX_DISAGREEMENT_MM = 2.0
MAX_ROTATION_DEGREES = 45.0
_PERTURBATION = np.array([0.07, -0.07, 0.07, 4, -4, 4])  # radians, then millimetres
_FLIP_MARGIN = 1.02  # a symmetric head fits its mirror image about as well as itself
# ITK uses one step length for all parameters. In this unit, rotations and translations move a head about equally.
_OPTIMISER_UNIT_MM = 40.0
_SEED = 1  # ITK seeds from the clock when given 0

LinearTransform = sitk.Euler3DTransform | sitk.AffineTransform  # maps fixed to moving RAS points


class PyramidLevel(NamedTuple):
    """The fixed and moving images at one resolution, with optional masks that restrict the metric."""

    fixed: sitk.Image
    moving: sitk.Image
    fixed_mask: sitk.Image | None = None
    moving_mask: sitk.Image | None = None


class TransformFit(NamedTuple):
    """A fitted transform and its metric value."""

    transform: LinearTransform
    mutual_information: float


def build_pyramid(fixed: Volume, moving: Volume) -> list[PyramidLevel]:
    """Clip and downsample both images to each of `PYRAMID_SPACINGS_MM`, from coarse to fine."""
    images = _clip_outliers(fixed), _clip_outliers(moving)
    return [PyramidLevel(*(downsample_image(image, size) for image in images)) for size in PYRAMID_SPACINGS_MM]


def fit_rigid_multistart(level: PyramidLevel, centre: np.ndarray, shifts: Sequence[np.ndarray]) -> TransformFit:
    """Fit a rigid transform about `centre` from each initial translation in `shifts`, and return the best result."""
    starts = (sitk.Euler3DTransform(centre.tolist(), 0, 0, 0, shift.tolist()) for shift in shifts)
    return _optimise_multistart([level], starts)


def _optimise_multistart(levels: Sequence[PyramidLevel], starts: Iterable[LinearTransform]) -> TransformFit:
    """Optimise each of `starts`, and return the fit with the highest mutual information."""
    return max((optimise_transform(levels, start) for start in starts), key=lambda fit: fit.mutual_information)


def optimise_transform(levels: Sequence[PyramidLevel], start: LinearTransform) -> TransformFit:
    """Optimise `start` over `levels` by gradient descent. The mutual information is 0 if the images lose overlap."""
    transform = _rescale_transform(start, _OPTIMISER_UNIT_MM)
    for level_mm in levels:
        level = PyramidLevel._make(
            image if image is None else _rescale_geometry(image, _OPTIMISER_UNIT_MM) for image in level_mm
        )
        method = sitk.ImageRegistrationMethod()
        # With more threads, the order of ITK's sums, and so the result, varies between runs.
        method.SetNumberOfThreads(1)
        method.SetNumberOfWorkUnits(1)
        method.SetMetricAsMattesMutualInformation(32)
        method.SetMetricSamplingStrategy(method.RANDOM)
        method.SetMetricSamplingPercentage(min(1, METRIC_SAMPLE_COUNT / _count_metric_voxels(level)), _SEED)
        if level.fixed_mask is not None:
            method.SetMetricFixedMask(level.fixed_mask)
        if level.moving_mask is not None:
            method.SetMetricMovingMask(level.moving_mask)
        method.SetInterpolator(sitk.sitkLinear)
        step = min(level.fixed.GetSpacing())
        method.SetOptimizerAsRegularStepGradientDescent(
            learningRate=step / 2,
            minStep=step / 200,
            numberOfIterations=200,
            relaxationFactor=0.8,
            gradientMagnitudeTolerance=1e-8,
        )
        method.MetricUseFixedImageGradientFilterOff()
        method.MetricUseMovingImageGradientFilterOff()
        method.SetInitialTransform(transform, inPlace=True)
        try:
            method.Execute(level.fixed, level.moving)
        except RuntimeError:
            return TransformFit(start, 0.0)
    return TransformFit(_rescale_transform(transform, 1 / _OPTIMISER_UNIT_MM), -method.GetMetricValue())


def validate_registration(
    best_fit: TransformFit,
    coarse_fit: TransformFit,
    levels: Sequence[PyramidLevel],
    points: np.ndarray,
    symmetric: bool = False,
) -> None:
    """Raise `ImageError` unless `best_fit`, from the finer `levels`, is plausible and reproducible at `points`.

    `coarse_fit` is the result at the coarsest level. Set `symmetric` for a fixed image, such as a template, that cannot
    reveal a left-right flip.
    """
    coarse, *finer = levels
    if best_fit.mutual_information < MIN_MUTUAL_INFORMATION:
        raise ImageError(f"the images are too dissimilar (mutual information {best_fit.mutual_information:.2f})")
    if (angle := compute_rotation_degrees(best_fit.transform)) > MAX_ROTATION_DEGREES:
        raise ImageError(f"the best fit rotates the head by {angle:.0f} degrees")
    # An optimiser converges even on unrelated images, so require the same optimum from a perturbed start.
    repeated_fit = optimise_transform(finer, _perturb_transform(best_fit.transform))
    if (distance := _compute_mean_displacement(best_fit, repeated_fit, points)) > MAX_DISAGREEMENT_MM:
        raise ImageError(f"two initialisations converged {distance:.1f} mm apart")
    # A better fit of a flipped image indicates a wrong orientation in one header.
    for flipped in _iter_flipped_levels(coarse, np.array(coarse_fit.transform.GetCenter()), symmetric):
        flipped_fit = optimise_transform([flipped], coarse_fit.transform)
        if flipped_fit.mutual_information > _FLIP_MARGIN * coarse_fit.mutual_information:
            raise ImageError("the image fits better flipped, so one header has the wrong orientation")


def sample_head_points(volume: Volume) -> np.ndarray:
    """Return (N, 3) world coordinates of above-mean voxels, subsampled in-plane. Raises `ImageError` if none."""
    subsampled = volume.voxels[::2, ::2]
    indices = np.argwhere(subsampled > subsampled.mean()) * (2, 2, 1)
    if not len(indices):
        raise ImageError("the image is blank")
    return apply_affine(volume.affine, indices)


def downsample_image(image: sitk.Image, voxel_mm: float) -> sitk.Image:
    """Downsample `image` by integer factors to a spacing near `voxel_mm`, keeping at least 8 voxels per axis."""
    factors = [
        max(1, min(round(voxel_mm / size), length // 8))
        for size, length in zip(image.GetSpacing(), image.GetSize(), strict=True)
    ]
    return sitk.BinShrink(image, factors)


def get_linear_matrix(transform: LinearTransform) -> np.ndarray:
    """Return the 3x3 linear part of `transform`."""
    return np.reshape(transform.GetMatrix(), (3, 3))


def compute_rotation_degrees(transform: LinearTransform) -> float:
    """Return the angle of the rotation closest to `transform`."""
    left, _, right = np.linalg.svd(get_linear_matrix(transform))
    return float(np.degrees(np.arccos(np.clip((np.trace(left @ right) - 1) / 2, -1, 1))))


def _rescale_transform(transform: LinearTransform, unit: float) -> LinearTransform:
    """Return a copy of `transform` with its centre and translation divided by `unit`."""
    scaled = type(transform)(transform)
    scaled.SetCenter(np.divide(transform.GetCenter(), unit).tolist())
    scaled.SetTranslation(np.divide(transform.GetTranslation(), unit).tolist())
    return scaled


def _rescale_geometry(image: sitk.Image, unit: float) -> sitk.Image:
    """Return a copy of `image` with its origin and spacing divided by `unit`."""
    scaled = sitk.Image(image)
    scaled.SetOrigin(np.divide(image.GetOrigin(), unit).tolist())
    scaled.SetSpacing(np.divide(image.GetSpacing(), unit).tolist())
    return scaled


def _count_metric_voxels(level: PyramidLevel) -> int:
    if level.fixed_mask is None:
        return level.fixed.GetNumberOfPixels()
    return int(np.count_nonzero(sitk.GetArrayViewFromImage(level.fixed_mask)))


def _perturb_transform(transform: LinearTransform) -> LinearTransform:
    rotation = sitk.Euler3DTransform(transform.GetCenter(), *_PERTURBATION[:3])
    perturbed = type(transform)(transform)
    perturbed.SetMatrix((get_linear_matrix(rotation) @ get_linear_matrix(transform)).ravel().tolist())
    perturbed.SetTranslation((transform.GetTranslation() + _PERTURBATION[3:]).tolist())
    return perturbed


def _compute_mean_displacement(first: TransformFit, second: TransformFit, points: np.ndarray) -> float:
    """Return the mean distance in mm between a sample of `points` mapped by `first` and by `second`."""
    samples = points[:: max(1, len(points) // 500)].tolist()
    offsets = [
        np.subtract(first.transform.TransformPoint(point), second.transform.TransformPoint(point)) for point in samples
    ]
    return float(np.linalg.norm(offsets, axis=1).mean())


def _iter_flipped_levels(level: PyramidLevel, centre: np.ndarray, symmetric: bool) -> Iterator[PyramidLevel]:
    """Yield `level` with the fixed image reflected about `centre` along each combination of world axes."""
    for signs in itertools.product((1, -1), repeat=3):
        if -1 in signs and not (symmetric and signs[0] == -1):
            mask = None if level.fixed_mask is None else _flip_geometry(level.fixed_mask, centre, signs)
            yield level._replace(fixed=_flip_geometry(level.fixed, centre, signs), fixed_mask=mask)


def _flip_geometry(image: sitk.Image, centre: np.ndarray, signs: tuple[int, ...]) -> sitk.Image:
    """Reflect `image` about `centre` along the world axes whose `signs` are -1, without changing its voxels."""
    flipped = sitk.Image(image)
    flipped.SetOrigin((centre + signs * (image.GetOrigin() - centre)).tolist())
    flipped.SetDirection((np.repeat(signs, 3) * image.GetDirection()).tolist())
    return flipped


def _clip_outliers(volume: Volume) -> sitk.Image:
    """Convert `volume` to ITK without extreme intensities, which would compress tissue into a few histogram bins."""
    low, high = np.percentile(volume.voxels, (0.1, 99.9))
    return _cast_to_itk(Volume(np.clip(volume.voxels, low, high, dtype=np.float32), volume.affine))


def register_to_reference(volume: Volume, reference: Volume) -> Volume:
    """Register `volume` rigidly to `reference` and resample it to that grid. Raises `ImageError` on a poor fit."""
    try:
        transform = find_rigid_transform(reorient_to_ras(volume), reorient_to_ras(reference))
        moved = warp_volume(volume, reference, transform)
    except ImageError as error:
        raise ImageError(f"registration failed: {error}") from None
    shift, angle = np.linalg.norm(transform.GetTranslation()), compute_rotation_degrees(transform)
    return moved.with_repair(f"registered to the first channel ({shift:.1f} mm, {angle:.1f} degrees)")


def find_rigid_transform(moving: Volume, fixed: Volume) -> LinearTransform:
    """Fit the rigid transform from RAS points of `fixed` to those of `moving`. Raises `ImageError` on a poor fit."""
    head = sample_head_points(fixed)
    centre = head.mean(axis=0)
    levels = build_pyramid(fixed, moving)
    # The headers initialise well within one session, and the centres of mass between sessions.
    centroid_shift = sample_head_points(moving).mean(axis=0) - centre
    coarse_fit = fit_rigid_multistart(levels[0], centre, (np.zeros(3), centroid_shift))
    best_fit = optimise_transform(levels[1:], coarse_fit.transform)
    validate_registration(best_fit, coarse_fit, levels, head)
    return best_fit.transform


HEAD_SCALE_RANGE = (0.65, 1.3)  # head size over template size; MNI templates are larger than most heads
MASK_DILATION_MM = 4.0  # includes the template's edge in the metric, and excludes the lesion's
_TYPICAL_HEAD_SCALE = 0.9
_SCALP_MM = 20.0


def fit_template(template: Volume, scan: Volume, lesion: Volume) -> np.ndarray:
    """Fit the 4x4 affine from RAS points of `scan` to `template`, ignoring `lesion`. Raises `ImageError` if poor."""
    template, scan = reorient_to_ras(template), reorient_to_ras(scan)
    head = sample_head_points(template)
    template_mask = _dilate_mask(Volume(template.voxels > template.voxels.mean(), template.affine))
    healthy = sitk.Not(_dilate_mask(reorient_to_ras(lesion)))
    levels = [
        level._replace(
            fixed_mask=sitk.Resample(template_mask, level.fixed, interpolator=sitk.sitkNearestNeighbor),
            moving_mask=healthy,
        )
        for level in build_pyramid(template, scan)
    ]
    starts = _build_initial_affines(levels[0], head, sample_head_points(scan))
    coarse_fit = _optimise_multistart(levels[:2], starts)
    best_fit = optimise_transform(levels[2:], coarse_fit.transform)

    linear = get_linear_matrix(best_fit.transform)
    largest, *_, smallest = np.linalg.svd(linear, compute_uv=False)
    if smallest < HEAD_SCALE_RANGE[0] or largest > HEAD_SCALE_RANGE[1]:
        raise ImageError(f"the best fit scales the head by {smallest:.2f} to {largest:.2f} relative to the template")
    to_scan = from_matvec(linear, best_fit.transform.TransformPoint((0, 0, 0)))
    indices = apply_affine(np.linalg.solve(scan.affine, to_scan), head)
    if (coverage := np.all((indices > -0.5) & (indices + 0.5 < scan.voxels.shape), axis=1).mean()) < MIN_COVERAGE:
        raise ImageError(f"the scan covers only {coverage:.0%} of the template's head")
    validate_registration(best_fit, optimise_transform(levels[:1], best_fit.transform), levels, head, symmetric=True)
    return np.linalg.inv(to_scan)


def _build_initial_affines(
    level: PyramidLevel, template_points: np.ndarray, scan_points: np.ndarray
) -> list[sitk.AffineTransform]:
    """Return two initial transforms: the best rigid fit, and one that puts the template inside the skull.

    From outside the skull, the template's brain surface converges on the scalp.
    """
    centre = template_points.mean(axis=0)
    centroid_shift = scan_points.mean(axis=0) - centre
    rigid = fit_rigid_multistart(level, centre, (np.zeros(3), centroid_shift)).transform
    # A neck in the field of view lowers the centre of mass, but does not move the vertex.
    vertex, template_vertex = (np.percentile(points[:, 2], 99.5) for points in (scan_points, template_points))
    height = vertex - _SCALP_MM - _TYPICAL_HEAD_SCALE * (template_vertex - centre[2])
    vertex_shift = (*centroid_shift[:2], height - centre[2])
    return [
        sitk.AffineTransform((_TYPICAL_HEAD_SCALE * rotation).ravel().tolist(), shift, centre.tolist())
        for rotation, shift in ((get_linear_matrix(rigid), rigid.GetTranslation()), (np.eye(3), vertex_shift))
    ]


def _dilate_mask(mask: Volume) -> sitk.Image:
    """Downsample `mask` to the finest pyramid level and dilate it by `MASK_DILATION_MM`."""
    image = downsample_image(_cast_to_itk(mask), PYRAMID_SPACINGS_MM[-1]) > 0
    return sitk.BinaryDilate(image, [round(MASK_DILATION_MM / size) for size in image.GetSpacing()])
