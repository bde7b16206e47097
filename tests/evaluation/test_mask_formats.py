"""Masks in every format, cropped, or with labels stored through a slope."""

from collections import Counter

import nibabel as nib
import numpy as np
import pytest

from nnunetv2_transrender.data.dataset import Dataset
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.evaluation.outputs import write_outputs
from nnunetv2_transrender.evaluation.scoring import evaluate
from nnunetv2_transrender.evaluation.summary import summarise
from nnunetv2_transrender.imaging import io
from nnunetv2_transrender.imaging.formats import list_images
from nnunetv2_transrender.imaging.grid import crop_to_foreground
from nnunetv2_transrender.imaging.volume import Volume
from tests.support.image_writers import save_in_format, save_segmentation
from tests.support.masks import (
    AFFINE,
    CUBE,
    EMPTY,
    SHAPE,
    SHIFTED_CUBE,
    fill_boxes,
    save_array,
    save_dataset_labels,
    save_masks,
)

SUFFIXES = (".nii", ".NII.GZ", ".mha", ".mhd", ".nrrd")
SECOND_CUBE = fill_boxes(np.s_[10:14, 2:6, 2:6])


@pytest.fixture
def directories(tmp_path):
    for name in ("labelsTr", "model"):
        (tmp_path / name).mkdir()
    return tmp_path / "labelsTr", tmp_path / "model"


def evaluate_values(directories, label="1", **options):
    return [scores.values for scores in evaluate(directories[0], {"m": directories[1]}, **options).scores["m"][label]]


@pytest.mark.parametrize("seed", range(8))
def test_scores_are_invariant_to_format_voxel_order_and_cropping(directories, seed):
    rng = np.random.default_rng(seed)
    save_array(directories[0].parent / "imagesTr/stored_0000.nii.gz", rng.uniform(size=SHAPE))
    for directory, mask, cropped in zip(directories, (CUBE, SHIFTED_CUBE), (seed & 1, seed & 2), strict=True):
        save_array(directory / "clean.nii.gz", mask)
        stored = crop_to_foreground(Volume(mask, AFFINE)) if cropped else Volume(mask, AFFINE)
        order = np.column_stack([rng.permutation(3), rng.choice([-1, 1], 3)])
        save_in_format(directory / f"stored{rng.choice(SUFFIXES)}", stored.voxels, stored.affine, order)
    clean, stored = evaluate_values(directories)
    assert stored == pytest.approx(clean)


def test_missed_lesion_distance_ignores_reference_cropping(directories):
    cropped = crop_to_foreground(Volume(CUBE, AFFINE))
    save_array(directories[0] / "a.nii.gz", cropped.voxels, cropped.affine)
    save_array(directories[1] / "a.nii.gz", EMPTY)
    assert evaluate_values(directories)[0]["hausdorff_px"] == pytest.approx(np.linalg.norm(SHAPE))


def test_slicer_segments_are_scored_by_name(directories):
    layers = (CUBE * 2 + SECOND_CUBE)[..., None]
    save_segmentation(directories[0] / "a.seg.nrrd", layers, AFFINE, {"Oedema": (0, 1), "Infarct": (0, 2)})
    save_array(directories[1] / "a.nii.gz", SHIFTED_CUBE)
    assert evaluate_values(directories, segments=["infarct"])[0]["dice"] == 0.75
    with pytest.raises(TransRenderError, match=r"case a: .*'Oedema', 'Infarct'; choose with --segment"):
        evaluate_values(directories)
    save_dataset_labels(directories[0].parent, {"infarct": 1, "oedema": 2})
    assert [evaluate_values(directories, label)[0]["dice"] for label in ("infarct", "oedema")] == [0.75, 0]


def test_labels_stored_with_a_slope_are_read_exactly(directories):
    labels = CUBE + SECOND_CUBE * 2 + fill_boxes(np.s_[20:, :4, :4], value=4)
    image = nib.Nifti1Image(labels.astype(np.float32), AFFINE, dtype=np.uint8)
    nib.save(image, directories[1] / "a.nii.gz")
    assert not np.allclose(nib.load(directories[1] / "a.nii.gz").get_fdata(), labels, atol=2e-3)
    save_array(directories[0] / "a.nii.gz", labels)
    assert [evaluate_values(directories, label)[0]["dice"] for label in "124"] == [1, 1, 1]


@pytest.mark.slow
def test_scoring_and_figures_read_each_file_once(tmp_path, monkeypatch):
    directories = {
        name: save_masks(tmp_path / name, {"a": CUBE + 2 * SECOND_CUBE}) for name in ("labelsTr", "one", "two")
    }
    save_array(tmp_path / "imagesTr/a_0000.nii.gz", CUBE)
    reads, read_nifti = Counter(), io.read_nifti
    monkeypatch.setattr(io, "read_nifti", lambda path: reads.update([path]) or read_nifti(path))
    evaluation = evaluate(directories.pop("labelsTr"), directories)
    write_outputs(evaluation, summarise(evaluation), tmp_path / "out")
    assert list(reads.values()) == [1] * 4


def test_reference_exceeding_its_scan_is_cropped_to_the_scan(directories):
    save_array(directories[0].parent / "imagesTr/a_0000.nii.gz", np.ones(SHAPE))
    grown = np.pad(CUBE, [(0, 2), (0, 0), (0, 0)])
    grown[-1, :3, :3] = 1
    save_segmentation(directories[0] / "a.seg.nrrd", grown[..., None], AFFINE, {"Infarct": (0, 1)})
    save_array(directories[1] / "a.nii.gz", CUBE)
    assert evaluate_values(directories)[0]["dice"] == 1


def test_segmentation_is_never_cropped_to_another(directories):
    for directory, mask in zip(directories, (CUBE, SHIFTED_CUBE), strict=True):
        part = crop_to_foreground(Volume(mask, AFFINE))
        save_segmentation(directory / "a.seg.nrrd", part.voxels[..., None], part.affine, {"Infarct": (0, 1)})
    with pytest.raises(TransRenderError, match="the grids differ"):
        evaluate_values(directories)
    save_array(directories[0].parent / "imagesTr/a_0000.nii.gz", np.ones(SHAPE))
    assert evaluate_values(directories)[0]["dice"] == 0.75


def test_unsupported_files_are_noted(directories):
    for directory in directories:
        nib.Nifti1Pair(CUBE, AFFINE).to_filename(directory / "a.hdr")
        for name in ("b.mnc", "summary.json", ".DS_Store"):
            (directory / name).touch()
    notes = evaluate(directories[0], {"m": directories[1]}).notes
    assert notes == [
        f"ignored in {directory}, as not in a supported mask format: b.mnc" for directory in directories[::-1]
    ]


def test_nifti_pairs_with_equal_headers_have_different_digests(tmp_path):
    for name, mask in (("a", CUBE), ("b", CUBE | SECOND_CUBE)):
        nib.Nifti1Pair(mask, AFFINE).to_filename(tmp_path / f"{name}.hdr")
    dataset = Dataset.from_masks(list_images(tmp_path), None)
    assert len(set(map(dataset.get_mask_digest, dataset.cases))) == 2
