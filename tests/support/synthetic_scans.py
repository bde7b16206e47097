"""Small synthetic scans and masks, and NIfTI files of them with varied headers."""

import itertools
import zlib

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

SHAPE = (12, 14, 10)
AFFINE = from_matvec(Rotation.from_euler("xz", [8, 5], degrees=True).as_matrix() * (1, 1.5, 3), (-6, -11, -14))
VOXEL_ML = 0.0045
VOXEL_ORDERS = [
    np.column_stack([axes, signs])
    for axes in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]


def make_noise_scan(key, shape=SHAPE):
    """Return uniform noise that is seeded by `key`."""
    return np.random.default_rng(zlib.crc32(str(key).encode())).integers(1, 1000, shape).astype(np.float32)


def make_lesion_block(length=3):
    """Return a mask of 4 × `length` voxels in the left hemisphere, which every flip or swap of axes would move."""
    mask = np.zeros(SHAPE, np.uint8)
    mask[1:3, 2 : 2 + length, 6:8] = 1
    return mask


def save_test_nifti(path, voxels, affine=AFFINE, *, order=None, qform=None):
    """Save `voxels` and return `path`. `order` is a nibabel orientation, and `qform` overrides the header's."""
    image = nib.Nifti1Image(voxels, affine)
    if order is not None:
        image = image.as_reoriented(order)
    if qform is not None:
        image.header.set_qform(qform, code=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)
    return path


def save_named_scans(root, names):
    """Write a file at each of the relative paths `names`: the lesion block for a mask, else noise seeded by it."""
    for name in names:
        is_mask = any(word in name for word in ("mask.", "_msk", "LesionSmooth"))
        save_test_nifti(root / name, make_lesion_block() if is_mask else make_noise_scan(name))
    return root


def load_stored_voxels(path):
    """Return the voxels of a NIfTI file, without reorientation."""
    return np.asarray(nib.load(path).dataobj)


def load_world_points(path):
    """Return the world coordinates of a mask's foreground in mm, sorted independently of the voxel order."""
    points = apply_affine(nib.load(path).affine, np.argwhere(load_stored_voxels(path)))
    return points[np.argsort(points @ (1, np.pi, np.e))]


def make_mirrored_affine(affine=AFFINE, shape=SHAPE):
    """Return the affine of the same grid with its first axis reversed."""
    return affine @ from_matvec(np.diag([-1, 1, 1]), (shape[0] - 1, 0, 0))


def make_shifted_affine(voxels_along_x):
    """Return `AFFINE` translated along its first axis."""
    return AFFINE @ from_matvec(np.eye(3), (voxels_along_x, 0, 0))


def truncate_file(path):
    """Delete the last third of the file at `path`."""
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 2 // 3])
