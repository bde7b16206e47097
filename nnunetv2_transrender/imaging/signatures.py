"""Detection of duplicate scans by keypoint signatures.

The keypoints of a scan are its deepest local minima. Noise and fine detail determine them, so different patients share
none, even on one template. Reorientation and intensity scaling preserve their relative positions and depths, and
cropping preserves a subset. Interpolation destroys them.
"""

import base64
import hashlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from nnunetv2_transrender.imaging.grid import compute_bounding_box
from nnunetv2_transrender.imaging.mask_values import binarise_mask

KEYPOINT_COUNT = 48
MIN_MATCHED_KEYPOINTS = 8
MIN_MATCHED_FRACTION = 0.4  # of the keypoints in the region that both scans cover
MAX_PATIENTS_PER_SCAN = 3  # a scan shared by more patients is a template or a prior, and identifies none
MIN_MASK_VOXELS = 50

_MAX_DEPTH = 2**16 - 1  # depths are stored relative to the deepest, so no intensity can be recovered
_KEYPOINT_DTYPE = np.dtype([("index", "<u4"), ("depth", "<u2")])
_DIGEST_PREFIX = "#"  # not among the characters of base64
_CHUNK_VOXELS = 2**16  # fits the CPU cache
_MAX_PAIRS_PER_HASH = 8  # per scan, which keeps the running time linear
_CORNERS = [(0, *three) for three in itertools.combinations(range(1, 5), 3)]
_EDGES = np.triu_indices(4, 1)
_PACK_WEIGHTS = 2 ** np.array([0, 20, 40])  # packs three integers into one
_VOXEL_ORDERS = np.array(
    [
        np.eye(3, dtype=int)[list(axes)] * signs
        for axes in itertools.permutations(range(3))
        for signs in itertools.product((1, -1), repeat=3)
    ]
)


@dataclass(frozen=True)
class _Keypoints:
    """A decoded signature."""

    coordinates: np.ndarray  # (keypoints, 3) voxel indices, by descending depth
    depths: np.ndarray
    step: float  # the quantisation step of the intensities, in the unit of `depths`


def compute_scan_signature(voxels: np.ndarray) -> str:
    """Return a signature of about 400 characters by which `group_duplicates` matches a 3D image; "" if constant."""
    voxels = _transpose_to_memory_order(voxels)
    indices, depths = _find_deepest_minima(voxels)
    if len(indices) < MIN_MATCHED_KEYPOINTS:  # a synthetic image without noise
        low, high = float(voxels.min()), float(voxels.max())
        if low == high:
            return ""
        return _DIGEST_PREFIX + _hash_projections(((voxels - low) * (254.9 / (high - low))).astype(np.uint8))
    unit = depths[0] / _MAX_DEPTH
    neighbourhoods = voxels.ravel()[indices[:, None] + [0, *_compute_neighbour_offsets(voxels)]]
    step = min(np.diff(np.unique(neighbourhoods).astype(float)).min() / unit, _MAX_DEPTH)
    header = [(length, 0) for length in voxels.shape[:2]] + [(voxels.shape[2], round(step))]
    records = np.array([*header, *zip(indices, np.rint(depths / unit), strict=True)], _KEYPOINT_DTYPE)
    return base64.b64encode(records.tobytes()).decode()


def compute_mask_digest(voxels: np.ndarray) -> str:
    """Hash a mask's foreground, invariant to orientation and padding. Returns "" below `MIN_MASK_VOXELS`."""
    foreground = binarise_mask(voxels[compute_bounding_box(voxels != 0)])
    return _hash_projections(foreground) if np.count_nonzero(foreground) >= MIN_MASK_VOXELS else ""


def group_duplicates(scans: Sequence[Sequence[str]], keys: Sequence[Iterable[Hashable]]) -> list[int]:
    """Return for each case the index of the first case connected to it by shared scans or shared keys.

    `scans` contains the signatures of each case's channels, and `keys` its other patient identifiers, such as a
    subject.
    """
    scan_ids = _assign_scan_ids([signature for signatures in scans for signature in signatures if signature])
    case_scans = [frozenset(scan_ids[signature] for signature in signatures if signature) for signatures in scans]
    all_keys = [[*case_keys, *[ids] * bool(ids)] for case_keys, ids in zip(keys, case_scans, strict=True)]
    patients = group_by_shared_keys(all_keys)

    patients_by_scan: dict[int, set[int]] = {}
    for patient, ids in zip(patients, case_scans, strict=True):
        for scan in ids:
            patients_by_scan.setdefault(scan, set()).add(patient)
    limit = min(MAX_PATIENTS_PER_SCAN, len(set(patients)) - 1)
    identifying_scans = [[scan for scan in ids if len(patients_by_scan[scan]) <= limit] for ids in case_scans]
    patient_keys = [[("patient", patient), *ids] for patient, ids in zip(patients, identifying_scans, strict=True)]
    return group_by_shared_keys(patient_keys)


def group_by_shared_keys(keys: Sequence[Iterable[Hashable]]) -> list[int]:
    """Return for each item the index of the first item connected to it, transitively, by shared `keys`."""
    groups = DisjointSet(range(len(keys)))
    first_by_key: dict[Hashable, int] = {}
    for index, item_keys in enumerate(keys):
        for key in item_keys:
            groups.merge(index, first_by_key.setdefault(key, index))
    first_by_group: dict[int, int] = {}
    return [first_by_group.setdefault(groups[index], index) for index in range(len(keys))]


def _transpose_to_memory_order(voxels: np.ndarray) -> np.ndarray:
    """Return `voxels` as a C-contiguous array, transposing to avoid a copy. Signatures ignore the axis order."""
    return np.ascontiguousarray(voxels.transpose(np.argsort(np.abs(voxels.strides))[::-1]))


def _hash_projections(voxels: np.ndarray) -> str:
    """Hash the per-slice sums along each axis, invariant to axis order, flips and zero padding."""
    sums = (voxels.sum(axis=axes, dtype=float) for axes in itertools.combinations(range(3), 2))
    profiles = [np.trim_zeros(profile).tolist() for profile in sums]
    return hashlib.sha256(repr(sorted(min(profile, profile[::-1]) for profile in profiles)).encode()).hexdigest()[:16]


def _compute_neighbour_offsets(voxels: np.ndarray) -> list[int]:
    """Return the flat index offsets of a voxel's face neighbours, along the axes longer than 2."""
    strides = (voxels.shape[1] * voxels.shape[2], voxels.shape[2], 1)
    return [
        sign * stride for stride, length in zip(strides, voxels.shape, strict=True) if length > 2 for sign in (1, -1)
    ]


def _find_deepest_minima(voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices and depths of the deepest local minima, excluding those at a border or background."""
    flat, offsets = voxels.ravel(), _compute_neighbour_offsets(voxels)
    indices, depths = np.empty(0, int), np.empty(0, np.float32)
    if not offsets:
        return indices, depths
    background, lengths = _estimate_background(flat), np.array(voxels.shape)
    for start in range(offsets[0], flat.size - offsets[0], _CHUNK_VOXELS):
        stop = min(start + _CHUNK_VOXELS, flat.size - offsets[0])
        neighbour_min = flat[start + offsets[0] : stop + offsets[0]].copy()
        for offset in offsets[1:]:
            np.minimum(neighbour_min, flat[start + offset : stop + offset], out=neighbour_min)
        depth = np.subtract(neighbour_min, flat[start:stop], dtype=np.float32)
        minima: np.ndarray = start + np.flatnonzero(depth > (depths[-1] if len(depths) == KEYPOINT_COUNT else 0))
        if not len(minima):
            continue
        coordinates = np.column_stack(np.unravel_index(minima, voxels.shape))
        is_interior = ((lengths <= 2) | (coordinates > 0) & (coordinates < lengths - 1)).all(axis=1)
        minima = minima[is_interior & (flat[minima[:, None] + [0, *offsets]] != background).all(axis=1)]
        indices, depths = np.append(indices, minima), np.append(depths, depth[minima - start])
        deepest = np.argsort(-depths, kind="stable")[:KEYPOINT_COUNT]
        indices, depths = indices[deepest], depths[deepest]
    return indices, depths


def _estimate_background(flat: np.ndarray) -> float:
    """Return the constant value around a skull-stripped brain, or NaN. Patients on a template may share its edge."""
    sample = flat[np.random.default_rng(0).integers(flat.size, size=1000)]
    values, counts = np.unique(sample, return_counts=True)
    return values[counts.argmax()] if counts.max() > len(sample) / 10 else np.nan


def _decode_signature(signature: str) -> _Keypoints:
    header, records = np.split(np.frombuffer(base64.b64decode(signature), _KEYPOINT_DTYPE), [3])
    coordinates = np.column_stack(np.unravel_index(records["index"], header["index"]))
    return _Keypoints(coordinates, records["depth"].astype(float), float(header["depth"][2]))


def _assign_scan_ids(signatures: Iterable[str]) -> dict[str, int]:
    """Map each signature to an integer that is equal for signatures of the same scan."""
    unique = sorted(set(signatures), key=lambda signature: (signature.startswith(_DIGEST_PREFIX), signature))
    keypoints = [_decode_signature(signature) for signature in unique if not signature.startswith(_DIGEST_PREFIX)]
    groups = DisjointSet(range(len(unique)))
    for first, second, *centres in _iter_candidate_pairs(keypoints):
        if not groups.connected(first, second) and _is_same_scan(keypoints[first], keypoints[second], *centres):
            groups.merge(first, second)
    return {signature: groups[index] for index, signature in enumerate(unique)}


def _iter_candidate_pairs(keypoint_sets: Sequence[_Keypoints]) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
    """Yield (index, index, centre, centre) for scans that share two congruent, equally spaced tetrahedra."""
    if not keypoint_sets:
        return
    tetrahedra = [_hash_tetrahedra(keypoints.coordinates) for keypoints in keypoint_sets]
    scan_indices = np.repeat(np.arange(len(tetrahedra)), [len(hashes) for hashes, _ in tetrahedra])
    hashes, centres = map(np.concatenate, zip(*tetrahedra, strict=True))
    order = np.argsort(hashes, kind="stable")
    hashes = hashes[order]
    repeats = [(np.flatnonzero(hashes[gap:] == hashes[:-gap]), gap) for gap in range(1, _MAX_PAIRS_PER_HASH + 1)]
    matches = np.concatenate([(order[starts], order[starts + gap]) for starts, gap in repeats], axis=1)
    matches = matches[:, np.lexsort(scan_indices[matches])]
    is_same_pair = (np.diff(scan_indices[matches]) == 0).all(axis=0)
    first_steps, second_steps = _encode_offsets(np.diff(centres[matches], axis=1))
    for one, other in matches[:, 1:][:, is_same_pair & (first_steps == second_steps)].T:
        yield int(scan_indices[one]), int(scan_indices[other]), centres[one], centres[other]


def _hash_tetrahedra(coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return shape hashes and 4 * centres of the tetrahedra of each keypoint and 3 of its 4 nearest deeper ones.

    Only deeper neighbours are used, so the shallower keypoints that enter after a crop change no existing hash.
    """
    ranks, offsets = np.arange(len(coordinates)), coordinates[:, None] - coordinates
    nearest = np.argsort(np.where(ranks[:, None] > ranks, np.square(offsets).sum(axis=2), np.inf), axis=1)[:, :4]
    corners = np.column_stack([ranks, nearest])[4:, _CORNERS].reshape(-1, 4)
    edges = np.sort(_encode_offsets(offsets[corners[:, _EDGES[0]], corners[:, _EDGES[1]]]), axis=1)
    hashes, unique_indices = np.unique(edges @ 1_000_003 ** np.arange(6), return_index=True)  # overflow is harmless
    return hashes, coordinates[corners[unique_indices]].sum(axis=1).astype(np.int32)


def _encode_offsets(offsets: np.ndarray) -> np.ndarray:
    """Encode each (..., 3) offset as one integer, invariant to axis order and flips."""
    return np.sort(np.abs(offsets)) @ _PACK_WEIGHTS


def _is_same_scan(first: _Keypoints, second: _Keypoints, first_centre: np.ndarray, second_centre: np.ndarray) -> bool:
    """Return whether a reorientation about the centres aligns the keypoints, with depths equal up to scale."""
    fixed = 4 * first.coordinates - first_centre
    reoriented = (4 * second.coordinates - second_centre) @ _VOXEL_ORDERS
    moved = reoriented[np.isin(reoriented @ _PACK_WEIGHTS, fixed @ _PACK_WEIGHTS).sum(axis=1).argmax()]
    _, first_indices, second_indices = np.intersect1d(fixed @ _PACK_WEIGHTS, moved @ _PACK_WEIGHTS, return_indices=True)
    if len(first_indices) < MIN_MATCHED_KEYPOINTS:
        return False

    scale = np.median(first.depths[first_indices] / np.maximum(second.depths[second_indices], 1))
    residuals = np.abs(first.depths[first_indices] - scale * second.depths[second_indices])
    matched_count = np.count_nonzero(residuals <= first.step + scale * second.step + first.depths[first_indices] / 500)
    low, high = np.maximum(fixed.min(0), moved.min(0)), np.minimum(fixed.max(0), moved.max(0))
    covered = min(np.count_nonzero(((low <= points) & (points <= high)).all(axis=1)) for points in (fixed, moved))
    return bool(matched_count >= max(MIN_MATCHED_KEYPOINTS, MIN_MATCHED_FRACTION * covered))
