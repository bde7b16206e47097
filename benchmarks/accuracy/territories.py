"""Check the sides and arterial territories of lesions in real scans."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from nnunetv2_transrender.imaging.io import read_mask, read_scan
from nnunetv2_transrender.imaging.midline import find_midline
from nnunetv2_transrender.lesions.case_view import CaseImages
from nnunetv2_transrender.lesions.components import Components
from nnunetv2_transrender.lesions.territories import Atlas, find_sides

HEAD_ROTATIONS = ((0, 0, 0), (10, 15, 25), (-10, -20, -20))  # degrees about x, y and z


def compare_midlines(atlas: Atlas, files: list[Path]) -> None:
    """Print each lesion's artery and side, and the fitted midline's distance from the atlas's, under rotation."""
    print("| Scan | Main artery | Fit | Side without an atlas | Midlines apart, mean and most |\n|---|---|---|---|---|")
    atlas_points = apply_affine(atlas.regions.affine, np.argwhere(atlas.regions.voxels))
    midline_points = atlas_points[np.abs(atlas_points[:, 0]) < 3] * (0, 1, 1)
    for scan, mask in zip(files[::2], files[1::2], strict=True):
        images = CaseImages.from_volumes(read_mask(mask), {"": read_scan(scan)})
        start = time.process_time()
        to_atlas = atlas.register_case(images.lesion, images.primary_scan)
        seconds, sides, distances = time.process_time() - start, set(), []
        for degrees in HEAD_ROTATIONS:
            rotation = from_matvec(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix())
            head, lesion = (
                replace(image, affine=rotation @ image.affine) for image in (images.primary_scan, images.lesion)
            )
            plane = find_midline(head, lesion.voxels)
            sides.add(find_sides(Components.from_mask(lesion), plane)[0] or "none")
            if plane is not None:
                distances.append(
                    np.abs(apply_affine(rotation @ np.linalg.inv(to_atlas), midline_points) @ plane[:3] + plane[3])
                )
        artery = atlas.locate_lesion(images.lesion, to_atlas).arteries[0].name
        distance_cell = f"{np.mean(distances):.1f} and {np.max(distances):.1f} mm"
        print(
            f"| {scan.name} | {artery} | {seconds:.1f} s | {', '.join(sorted(sides))} | {distance_cell} |", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("atlas", type=Path)
    parser.add_argument("files", type=Path, nargs="+", metavar="SCAN MASK")
    arguments = parser.parse_args()
    compare_midlines(Atlas(arguments.atlas), arguments.files)
