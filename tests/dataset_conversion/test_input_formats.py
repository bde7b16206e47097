"""Every supported input format gives the same dataset as plain NIfTI files."""

import gzip
import shutil

import nibabel as nib
import numpy as np
import openpyxl
import pytest
from nibabel.affines import from_matvec
from nnunetv2.imageio.nibabel_reader_writer import NibabelIOWithReorient

from nnunetv2_transrender.data.cases import Case
from nnunetv2_transrender.data.dataset import Dataset
from nnunetv2_transrender.imaging.grid import match_grid
from nnunetv2_transrender.imaging.io import read_volume
from tests.support.image_writers import (
    MM_PER_UNIT,
    PATIENT_NAME,
    rotate_about_x,
    save_dicom,
    save_in_format,
    save_segmentation,
)
from tests.support.release_layouts import write_source_table
from tests.support.synthetic_scans import (
    AFFINE,
    VOXEL_ORDERS,
    load_stored_voxels,
    make_lesion_block,
    make_noise_scan,
    save_test_nifti,
)

SUFFIXES = [".nii.gz", ".NII", ".mha", ".MHA", ".mhd", ".nrrd"]
BOX = np.s_[1:4, 2:6, 5:9]
BOX_AFFINE = AFFINE @ from_matvec(np.eye(3), [side.start for side in BOX])


def write_workbook(source, column_names, rows):
    workbook = openpyxl.Workbook()
    for row in (column_names, *rows):
        workbook.active.append([str(cell).removeprefix(f"{source}/") for cell in row])
    workbook.save(source / "cohort.xlsx")
    return source / "cohort.xlsx"


def read_with_nnunet(path):
    """Return the voxels and the spacing that nnU-Net's reader gives for `path`."""
    voxels, properties = NibabelIOWithReorient().read_images([str(path)])
    return voxels[0], properties["spacing"]


def assert_matches_reference(dataset, case, source, images):
    """Assert that nnU-Net reads `case` as it reads plain NIfTI files of `images` and the lesion block."""
    for written, voxels in [
        (dataset.get_mask_path(case), make_lesion_block()),
        *((dataset.get_image_path(case, n), image) for n, image in enumerate(images)),
    ]:
        (actual, spacing), (expected, expected_spacing) = (
            read_with_nnunet(written),
            read_with_nnunet(save_test_nifti(source / "clean.nii", voxels)),
        )
        assert np.allclose(spacing, expected_spacing, atol=1e-3), case
        assert np.allclose(actual / actual.max(), expected / expected.max(), atol=1e-4), case
        assert actual.std() > 1e-6, "nnU-Net's z-score would flatten it"


@pytest.mark.slow
def test_archived_scans_match_reference_in_any_format_order_unit_and_scale(source, tmp_path, convert):
    rng = np.random.default_rng(0)

    def save_in_random_format(name, voxels, affine=AFFINE):
        order, unit = VOXEL_ORDERS[rng.integers(48)], rng.choice(list(MM_PER_UNIT))
        return save_in_format(source / f"{name}{rng.choice(SUFFIXES)}", voxels, affine, order, unit)

    rows = []
    for case in range(24):
        scans = [
            save_in_random_format(f"{kind}{case}", make_noise_scan((case, kind)) * 10 ** rng.uniform(-12, 12))
            for kind in ("dwi", "adc")
        ]
        mask = save_in_random_format(
            f"mask{case}", *[(make_lesion_block(), AFFINE), (make_lesion_block()[BOX], BOX_AFFINE)][case % 2]
        )
        rows.append([case, *scans, mask])
    write_workbook(source, ["case", "dwi", "adc", "mask"], rows)
    (source / "README.txt").write_text("Scans of 2024")

    dataset = convert("table", shutil.make_archive(tmp_path / "cohort", "gztar", source))

    for case in range(24):
        assert_matches_reference(dataset, case, source, [make_noise_scan((case, kind)) for kind in ("dwi", "adc")])


@pytest.mark.slow
def test_dicom_tags_are_dropped_and_diffusion_series_is_split_by_b_value(source, tmp_path, convert):
    save_dicom(source / "P1", make_noise_scan("dwi"), AFFINE, 3, "trace")
    save_dicom(source / "P1", make_noise_scan("adc"), AFFINE, 4, "adc map")
    adc = make_noise_scan("adc") * 1e-6
    series = np.stack([make_noise_scan("dwi") / np.exp(-1000 * adc), make_noise_scan("dwi")], axis=-1).astype(
        np.float32
    )
    save_test_nifti(source / "series.nii.gz", series)
    (source / "series.bval").write_text("0 1000")
    save_test_nifti(source / "mask.nii", make_lesion_block())
    rows = [
        ["a", "P1#3", "P1#4", "mask.nii", "P1", "."],
        ["b", "series.nii.gz", "series.nii.gz", "mask.nii", "P2", "left MCA/PCA"],
    ]
    write_workbook(source, ["case", "DWI", "ADC", "mask", "patient", "DWI findings"], rows)

    dataset = convert("table", shutil.make_archive(tmp_path / "cohort", "zip", source))

    for case in "ab":
        assert_matches_reference(dataset, case, source, [make_noise_scan("dwi"), make_noise_scan("adc")])
    for path in filter(lambda path: path.is_file(), dataset.directory.rglob("*")):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert PATIENT_NAME.encode() not in content and b"20200101" not in content


def test_missing_dicom_directories_are_reported(source, convert_expecting_error):
    path = write_source_table(source, {"a": {}})
    path.write_text("case,T1,flair,mask\na,a_t1.nii.gz,moved/flair,a_mask.nii.gz")
    assert "moved/flair: no such file" in convert_expecting_error("table", path)


def test_slicer_segments_are_selected_by_name(source, convert, convert_expecting_error):
    oedema = np.zeros_like(make_lesion_block())
    oedema[3, 5, 8] = 1
    layers = (7 * make_lesion_block() + 2 * oedema)[BOX][..., None]
    mask = save_segmentation(source / "a.seg.nrrd", layers, BOX_AFFINE, {"Oedema": (0, 2), "Infarct": (0, 7)})
    path = write_source_table(source, {"a": {"mask": mask}, "b": {}})

    assert "segments 'Oedema', 'Infarct'; choose with --segment" in convert_expecting_error("table", path)
    single_class = convert("table", path, "--segment", "infarct")
    multi_class = convert("table", path, "--label", "core=Infarct,1", "--label", "oedema=Oedema", dataset_id=2)

    assert np.array_equal(load_stored_voxels(single_class.get_mask_path("a")), make_lesion_block())
    assert np.array_equal(load_stored_voxels(multi_class.get_mask_path("a")), make_lesion_block() + 2 * oedema)
    assert np.array_equal(load_stored_voxels(multi_class.get_mask_path("b")), make_lesion_block())


def test_tilted_thick_slices_keep_acquisition_plane(source, convert, monkeypatch):
    affine = rotate_about_x(AFFINE, 42)
    files = {
        "image": save_test_nifti(source / "t1.nii", make_noise_scan("a"), affine),
        "mask": save_test_nifti(source / "m.nii", make_lesion_block(), affine),
    }

    dataset = convert("table", write_source_table(source, {"a": files, "b": {}, "c": {}}))

    assert_matches_reference(dataset, "a", source, [make_noise_scan("a")])
    assert "sliced as acquired" in dataset.load_rows()["a"]["repairs"] and not dataset.load_rows()["b"]["repairs"]
    assert np.allclose(nib.load(dataset.get_mask_path("a")).get_qform(), affine, atol=1e-3)
    assert np.array_equal(
        match_grid(read_volume(dataset.get_mask_path("a")), read_volume(files["image"])).voxels, make_lesion_block()
    )

    case = Case("a", {"T1": dataset.get_image_path("a")})
    signatures = Dataset([case]).get_signatures(case)
    monkeypatch.setattr("nnunetv2_transrender.data.dataset.read_scan", None)  # forces use of the cache
    assert signatures and Dataset([case], dataset.directory).get_signatures(case) == signatures


def test_archived_pair_and_mgz_files_convert_and_unmatched_images_are_listed(source, tmp_path, convert):
    for case in "ab":
        nib.Nifti1Pair(make_noise_scan(case), AFFINE).to_filename(source / f"{case}.hdr")
    nib.MGHImage(make_lesion_block(), AFFINE).to_filename(
        save_test_nifti(source / "mask.nii", make_lesion_block()).with_suffix(".mgz")
    )
    (source / "cases.csv").write_text("case,T1,mask\na,a.hdr,mask.mgz\nb,b.img,mask.mgz")

    dataset = convert("table", shutil.make_archive(tmp_path / "cohort", "zip", source))

    for case in "ab":
        assert_matches_reference(dataset, case, source, [make_noise_scan(case)])
    assert "Ignored images that match no case: mask.nii\n" in dataset.stdout


def test_single_trace_or_b0_volume_in_wrong_channel_is_rejected(source, convert_expecting_error):
    for b in (0, 1000):
        save_dicom(source / f"b{b}", make_noise_scan(b), AFFINE, DiffusionBValue=b)
    save_test_nifti(source / "trace.nii", make_noise_scan(1))
    save_test_nifti(source / "mask.nii", make_lesion_block())
    rows = ["a,trace.nii,trace.nii", "b,b1000,b1000", "c,b0,trace.nii"]
    (source / "cases.csv").write_text("\n".join(["case,dwi,adc,mask", *(f"{row},mask.nii" for row in rows)]))
    stdout = convert_expecting_error("table", source / "cases.csv")
    for message in ("dwi and adc are the same image", "at b=1000, not an ADC", "at b=0, not a dwi"):
        assert message in stdout
