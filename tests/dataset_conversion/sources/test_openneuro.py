import numpy as np
from nibabel.affines import from_matvec

from tests.support.synthetic_scans import (
    AFFINE,
    SHAPE,
    load_stored_voxels,
    make_lesion_block,
    make_noise_scan,
    save_named_scans,
    save_test_nifti,
)

ANNEX_TARGET = "../../.git/annex/objects/Xk/9p/SHA256E-s100--00.nii.gz/SHA256E-s100--00.nii.gz"


def list_soop_paths(number, masks=("lesion",)):
    subject = f"sub-{number}"
    images = [f"{subject}/dwi/{subject}_rec-{kind}_dwi.nii.gz" for kind in ("TRACE", "ADC")]
    directory = f"derivatives/lesion_masks/{subject}/dwi"
    return images + [f"{directory}/{subject}_space-TRACE_desc-{kind}_mask.nii.gz" for kind in masks]


def test_soop_resamples_adc_and_merges_acute_and_chronic_masks(source, convert):
    first, split = list_soop_paths(1, ("lesion", "lesionAcute")), list_soop_paths(235, ("lesionAcute", "lesionChronic"))
    save_named_scans(source, first + split + list_soop_paths(7, ()))
    save_test_nifti(source / first[0], make_noise_scan(1)[..., None])
    ramp = np.indices((2 * SHAPE[0], *SHAPE[1:]))[0].astype(np.float32)
    save_test_nifti(source / first[1], ramp, AFFINE @ from_matvec(np.diag([0.5, 1, 1])))
    save_test_nifti(source / first[3], make_lesion_block(1))
    save_test_nifti(source / split[3], make_lesion_block()[::-1])

    dataset = convert("soop", source)

    assert dataset.load_column("set") == {"sub-1": "train", "sub-235": "train", "sub-7": "unlabelled"}
    assert np.allclose(load_stored_voxels(dataset.get_image_path("sub-1", 1)), ramp[::2], atol=1e-3)
    assert np.array_equal(load_stored_voxels(dataset.get_mask_path("sub-1")), make_lesion_block())
    assert np.array_equal(
        load_stored_voxels(dataset.get_mask_path("sub-235")), make_lesion_block() | make_lesion_block()[::-1]
    )


def test_arc_selects_the_run_with_a_mask(source, convert):
    runs = [f"sub-M2001/ses-1253/anat/sub-M2001_ses-1253_acq-spc3_run-{run}_T2w" for run in (2, 3)]
    mask = f"derivatives/lesion_masks/{runs[1]}_desc-lesion_mask.nii.gz"
    save_named_scans(source, [*(f"{run}.nii.gz" for run in runs), mask])

    dataset = convert("arc", source)

    assert dataset.load_column("subject") == {"sub-M2001_ses-1253_acq-spc3_run-3": "sub-M2001"}
    assert np.array_equal(
        load_stored_voxels(dataset.get_image_path("sub-M2001_ses-1253_acq-spc3_run-3")),
        make_noise_scan(f"{runs[1]}.nii.gz"),
    )


def test_unfetched_annex_files_are_reported(source, convert_expecting_error):
    save_named_scans(source, list_soop_paths(1) + list_soop_paths(2))
    link, pointer = source / list_soop_paths(1)[0], source / list_soop_paths(2)[2]
    link.unlink()
    link.symlink_to(ANNEX_TARGET)
    pointer.write_text("/annex/objects/SHA256E-s100--00.nii.gz\n")

    stdout = convert_expecting_error("soop", source)

    assert f"{link}: an unfetched git-annex link" in stdout
    assert f"{pointer}: an unfetched git-annex link" in stdout
