"""Territories and the frequency map, for masks in an atlas's space and for scans that must be registered."""

import re
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.affines import apply_affine, from_matvec
from PIL import Image

from nnunetv2_transrender.data.cases import Case
from nnunetv2_transrender.data.labels import Labels
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging import coregistration
from nnunetv2_transrender.imaging.coregistration import fit_template
from nnunetv2_transrender.imaging.grid import crop_volume
from nnunetv2_transrender.imaging.io import read_volume
from nnunetv2_transrender.imaging.midline import find_midline
from nnunetv2_transrender.imaging.volume import Volume
from nnunetv2_transrender.lesions.case_view import CaseImages
from nnunetv2_transrender.lesions.components import Components
from nnunetv2_transrender.lesions.overlap_map import PANEL_COLUMNS
from nnunetv2_transrender.lesions.report import LesionReport, report_masks
from nnunetv2_transrender.lesions.territories import Atlas, find_sides, is_in_same_space
from tests.support.analytic_head import make_analytic_head, make_rigid_affine
from tests.support.browser import ParsedPage
from tests.support.commands import run
from tests.support.image_writers import save_in_format
from tests.support.masks import CUBE, EMPTY, SHIFTED_CUBE, fill_boxes, read_csv_rows, save_array

AFFINE = from_matvec(np.diag([-1.0, 2, 5]), [11.5, -20, -30])  # the first twelve columns are on the right
REGIONS = fill_boxes(np.s_[:12, :10], value=2) + fill_boxes(np.s_[12:, :10], value=7)


@pytest.fixture
def atlas(tmp_path):
    (tmp_path / "names.txt").write_text("2|R|right one|1\r\n7|L|=left one|1\r\n")
    return save_array(tmp_path / "atlas.nii.gz", REGIONS, AFFINE), tmp_path / "names.txt"


@pytest.mark.slow
def test_territories_sides_and_frequency_are_invariant_to_voxel_order_and_resolution(atlas, tmp_path):
    across = fill_boxes(np.s_[10:16, 8:12, 0])
    for name, mask in {"across": across, "healthy": EMPTY, "right": CUBE}.items():
        save_array(tmp_path / "masks" / f"{name}.nii.gz", mask, AFFINE)
    save_in_format(tmp_path / "masks/reoriented.mha", CUBE, AFFINE, np.array([[2, -1], [0, -1], [1, 1]]))
    save_array(tmp_path / "masks/coarse.nii.gz", CUBE[::2], AFFINE @ from_matvec(np.diag([2, 1, 1]), [0.5, 0, 0]))
    output = tmp_path / "out"
    run("transrender", "report", tmp_path / "masks", "-o", output, "--atlas", atlas[0], "--atlas-labels", atlas[1])

    cube = ["2", "right one", "0.64", "0.04444444"]
    assert [list(row.values()) for row in read_csv_rows(output / "territories.csv")] == [
        ["across", "7", "'=left one", "0.08", "0.00555556"],
        ["across", "2", "right one", "0.04", "0.00277778"],
        *([name, *cube] for name in ("coarse", "reoriented", "right")),
    ]
    assert [
        [row[name] for name in ("main_territory", "side", "outside_atlas_ml")]
        for row in read_csv_rows(output / "volumes.csv")
    ][:3] == [
        ["'=left one", "both", "0.12"],
        ["right one", "right", "0.0"],
        ["", "", "0.0"],
    ]
    frequency = nib.load(output / "lesion_frequency.nii.gz")
    assert np.array_equal(frequency.dataobj, across + 3 * CUBE)
    assert np.allclose(frequency.affine, AFFINE)
    assert np.array_equal(nib.load(output / "atlas_space/reoriented.nii.gz").dataobj, CUBE)
    assert not (output / "arteries.csv").exists()


@pytest.mark.slow
def test_overlap_map_counts_patients_once_in_radiological_orientation(atlas, tmp_path):
    for patient in "ab":
        for session, mask in enumerate((CUBE, SHIFTED_CUBE)):
            save_array(tmp_path / f"masks/sub-{patient}_ses-{session}.nii.gz", mask, AFFINE)
    page, _ = report_masks(tmp_path / "masks", tmp_path / "out", atlas=Atlas(*atlas))
    assert np.array_equal(nib.load(tmp_path / "out/lesion_frequency.nii.gz").dataobj, 2 * (CUBE | SHIFTED_CUBE))
    texts = list(filter(None, ParsedPage(page.read_text("utf-8")).texts))
    assert texts[texts.index("right one") :][:3] == ["right one", "2", "2"]

    figure = np.asarray(Image.open(tmp_path / "out/lesion_frequency.png").convert("RGB"))
    _, columns = np.nonzero(np.ptp(figure[:, : int(0.905 * figure.shape[1])], axis=-1) > 100)
    within_slices = (columns / figure.shape[1] - 0.005) / 0.9 * PANEL_COLUMNS % 1
    assert len(columns) and within_slices.max() < 0.5


@pytest.mark.parametrize(
    "transform",
    [make_rigid_affine((0, 0, 0), (8, 0, 0)), make_rigid_affine((0, 0, 10), (0, 0, 0)), np.diag([1, 1, 0.5, 1])],
)
def test_mask_outside_atlas_space_has_a_volume_but_no_territories(atlas, tmp_path, transform):
    save_array(tmp_path / "masks/a.nii.gz", CUBE, transform @ AFFINE)
    page, (failure,) = report_masks(tmp_path / "masks", tmp_path / "out", atlas=Atlas(*atlas))
    assert re.match(r"case a .*not known to lie in the atlas's space.*--images.*--template", failure)
    assert "No territories: its grid" in page.read_text("utf-8")
    assert read_csv_rows(tmp_path / "out/territories.csv") == [] and float(
        read_csv_rows(page.parent / "volumes.csv")[0]["volume_ml"]
    )


def test_mni_grids_share_a_space_only_with_an_atlas_on_an_mni_grid():
    def make_grid(shape, spacing, origin):
        return Volume(np.broadcast_to(0, shape), from_matvec(np.diag(spacing), origin))

    fsl, icbm = (
        make_grid((91, 109, 91), (-2, 2, 2), (90, -126, -72)),
        make_grid((197, 233, 189), (1, 1, 1), (-98, -134, -72)),
    )
    conformed = make_grid((256, 256, 256), (1, 1, 1), (-128, -128, -128))
    assert is_in_same_space(icbm, [fsl])
    assert not is_in_same_space(conformed, [fsl])
    assert not is_in_same_space(icbm, [conformed])


@pytest.mark.parametrize(
    ("text", "message"),
    [("2 a", "contains 7, which .* does not name"), ("2 a\n2 b", "twice"), ("<atlas>", "no region")],
)
def test_invalid_region_table_is_rejected(atlas, text, message):
    atlas[1].write_text(text)
    with pytest.raises(TransRenderError, match=message):
        Atlas(*atlas)


def find_side_in_scan(lesion, scan):
    return find_sides(Components.from_mask(lesion), find_midline(scan, lesion.voxels))[0]


def test_territory_columns_are_zero_filled_and_pages_share_their_meaning(tmp_path, monkeypatch):
    monkeypatch.setattr(LesionReport, "_write_overlap_map", lambda *_: None)
    (tmp_path / "atlas.csv").write_text("index,name,artery\n2,deep right,right carotid\n7,deep (left),left carotid\n")
    atlas = Atlas(save_array(tmp_path / "atlas.nii.gz", REGIONS, AFFINE))
    save_array(tmp_path / "masks/two.nii.gz", CUBE + fill_boxes(np.s_[20, 2, 2], np.s_[20, 15, 2]), AFFINE)
    save_array(tmp_path / "masks/healthy.nii.gz", EMPTY, AFFINE)
    save_array(tmp_path / "masks/unregistered.nii.gz", CUBE, np.eye(4))
    page, _ = report_masks(tmp_path / "masks", tmp_path / "out", atlas=atlas)

    rows = read_csv_rows(tmp_path / "out/volumes.csv")
    names = ("territory_2_deep_right_ml", "territory_7_deep_left_ml", "artery_1_right_carotid_ml", "main_territory")
    assert [[row[name] for name in names] for row in rows] == [
        ["0.0", "0.0", "0.0", ""],
        ["0.64", "0.01", "0.64", "deep right"],
        ["", "", "", ""],
    ]
    lesions = [(row["side"], row["main_territory"]) for row in read_csv_rows(tmp_path / "out/lesions.csv")]
    assert lesions == [("right", "deep right"), ("left", "deep (left)"), ("left", ""), ("", "")]
    texts = list(filter(None, ParsedPage((tmp_path / "out/cases/two.html").read_text("utf-8")).texts))
    assert [texts[texts.index(title) + 1] for title in ("Main territory", "Main artery")] == [
        "Deep right",
        "Right carotid",
    ]
    assert "deep right" in ParsedPage(page.read_text("utf-8")).texts
    dictionary = read_csv_rows(tmp_path / "out/data_dictionary.csv")
    for table in ("volumes.csv", "lesions.csv", "territories.csv", "arteries.csv"):
        documented = [entry["column"] for entry in dictionary if entry["table"] == table and entry["description"]]
        assert documented == list(read_csv_rows(tmp_path / "out" / table)[0])


def get_world_coordinates(volume):
    """Return the world coordinates of every voxel, as (X, Y, Z, 3)."""
    return apply_affine(volume.affine, np.moveaxis(np.indices(volume.voxels.shape), 0, -1))


@pytest.mark.slow
def test_scan_is_registered_and_failed_registration_is_reported(tmp_path):
    template, transform = (
        make_analytic_head("flair", (3, 3, 3)),
        make_rigid_affine((8, -5, 10), (30, -20, 15)) @ np.diag([0.85, 0.95, 0.9, 1]),
    )
    scan = make_analytic_head("dwi", (2.5, 2.5, 4), transform)
    # In the template the lesion is on the left, though in the scanner it lies to the right of x = 0.
    lesion = np.linalg.norm(get_world_coordinates(scan) - apply_affine(transform, (-20, -25, 10)), axis=-1) < 12
    x, y, _ = np.moveaxis(get_world_coordinates(template), -1, 0)
    regions = (template.voxels > 100) * (1 + (x > 0) + 2 * (y > 0)).astype(np.uint8)
    (tmp_path / "names.txt").write_text("1 left back\n2 right back\n3 left front\n4 right front")
    files = save_array(tmp_path / "atlas.nii", regions, template.affine), tmp_path / "names.txt"
    noise = np.random.default_rng(0).uniform(size=lesion.shape)
    for name, voxels in (("good", np.where(lesion, 2000, scan.voxels)), ("noise", noise)):
        save_array(tmp_path / "scans" / f"{name}.nii", voxels, scan.affine)
        save_array(tmp_path / "masks" / f"{name}.nii", lesion.view(np.uint8), scan.affine)

    atlas = Atlas(*files, save_array(tmp_path / "template.nii", template.voxels, template.affine))
    _, failures = report_masks(tmp_path / "masks", tmp_path / "out", images=tmp_path / "scans", atlas=atlas)
    good, bad = read_csv_rows(tmp_path / "out/volumes.csv")
    assert (good["main_territory"], good["side"], good["registration"]) == ("left back", "left", "done")
    assert [row["volume_ml"] for row in read_csv_rows(tmp_path / "out/territories.csv")] == [good["volume_ml"]]
    resampled = read_volume(tmp_path / "out/atlas_space/good.nii.gz").voxels
    assert get_world_coordinates(template)[resampled > 0].mean(axis=0) == pytest.approx((-20, -25, 10), abs=1.5)
    images = (sitk.ReadImage(file) for file in (tmp_path / "masks/good.nii", files[0]))
    by_itk = sitk.Resample(*images, sitk.ReadTransform(tmp_path / "out/atlas_space/good.tfm"), sitk.sitkNearestNeighbor)
    assert np.array_equal(sitk.GetArrayFromImage(by_itk).T, resampled)
    assert (bad["volume_ml"], bad["main_territory"]) == (good["volume_ml"], "")
    assert failures == [f"case noise has no territories: {bad['registration']}"]
    assert [path.name for path in (tmp_path / "out").glob("*_atlas.png")] == ["good_atlas.png"]


def test_cached_slices_and_registration_are_reused_without_the_scan(tmp_path, atlas, monkeypatch):
    transform = make_rigid_affine((0, 0, 0), (8, 0, 0))
    mask = save_array(tmp_path / "a.nii.gz", CUBE, transform @ AFFINE)
    scan = save_array(tmp_path / "scan.nii.gz", np.random.default_rng(0).uniform(size=CUBE.shape), transform @ AFFINE)

    def render_page(scans, template=scan):
        with LesionReport.open(tmp_path / "out", Labels(), Atlas(*atlas, template)) as report:
            report.add_mask_file(Case("a", scans, mask), None, use_cache=True)
            return report.write_files().read_text("utf-8")

    monkeypatch.setattr("nnunetv2_transrender.lesions.report.save_overlap_figure", lambda *_: None)
    monkeypatch.setattr(coregistration, "fit_template", lambda *_: np.linalg.inv(transform))
    first = render_page({"dwi": scan})
    assert "Right one" in first and render_page({}) == first
    with_another_template = render_page({}, atlas[0])
    assert "No territories" in with_another_template and ">dwi<" in with_another_template
    save_array(mask, SHIFTED_CUBE, transform @ AFFINE)
    assert ">dwi<" not in render_page({})


@pytest.mark.parametrize("seed", range(4))
def test_side_without_an_atlas_is_invariant_to_head_pose(seed):
    rng = np.random.default_rng(seed)
    transform = make_rigid_affine(rng.uniform(-20, 20, 3), rng.uniform(-30, 30, 3))
    scan = make_analytic_head("dwi", (3, 3, 4), transform)

    def find_side(x, voxels=scan.voxels):
        lesion = np.linalg.norm(get_world_coordinates(scan) - apply_affine(transform, (x, 40, 10)), axis=-1) < 6
        return find_side_in_scan(Volume(lesion, scan.affine), Volume(np.where(lesion, 2000, voxels), scan.affine))

    assert [find_side(x) for x in (-12, 0, 12)] == ["left", "", "right"]
    assert find_side(30, 2000 * rng.uniform(size=scan.voxels.shape)) == find_side(30, np.zeros_like(scan.voxels)) == ""


@pytest.mark.slow
def test_registration_rejects_a_thin_slab():
    slab = crop_volume(make_analytic_head("dwi", (3, 3, 3)), np.s_[0:99, 0:99, 18:27])
    with pytest.raises(TransRenderError, match="covers only"):
        fit_template(make_analytic_head("flair", (3, 3, 3)), slab, Volume(np.zeros_like(slab.voxels), slab.affine))


@pytest.fixture(scope="module")
def arterial_atlas(real_data):
    return Atlas(real_data / "arterial-atlas/ArterialAtlas136.nii.gz")


@pytest.mark.slow
def test_real_masks_match_voxelwise_counts_in_the_real_atlas(real_data, arterial_atlas):
    for file in sorted((real_data / "soop-masks").glob("*.nii.gz"))[::24]:
        mask = read_volume(file)
        mask = Volume(mask.voxels > 0, mask.affine)
        location = arterial_atlas.locate_lesion(mask, arterial_atlas.register_case(mask, None))
        counts = np.bincount(arterial_atlas.regions.voxels[mask.voxels], minlength=33)
        assert {territory.region: round(territory.volume_ml * 1000) for territory in location.territories} == {
            region: count for region, count in enumerate(counts) if region and count
        }
        left_middle = sum(
            territory.volume_ml for territory in location.arteries if territory.name == "middle cerebral artery left"
        )
        assert round(left_middle * 1000) == counts[5:16:2].sum()
        assert location.side in ("both", "left" if counts[1::2].sum() > counts[2::2].sum() else "right")


@pytest.mark.parametrize(
    ("stem", "channel", "artery"),
    [
        ("acute-dwi/small", "dwi", "vertebrobasilar arteries"),
        ("t1-with-skull/sub-M2051", "T1w", "middle cerebral artery"),
    ],
)
@pytest.mark.slow
def test_real_heads_with_skulls_register_to_the_default_template(real_data, arterial_atlas, stem, channel, artery):
    scan, mask = (read_volume(real_data / f"{stem}_{suffix}.nii.gz") for suffix in (channel, "mask"))
    images = CaseImages.from_volumes(replace(mask, voxels=mask.voxels > 0), {channel: scan})
    location = arterial_atlas.locate_lesion(
        images.lesion, arterial_atlas.register_case(images.lesion, images.primary_scan)
    )
    assert (location.arteries[0].name, location.side) == (f"{artery} left", "left")
    assert find_side_in_scan(images.lesion, images.primary_scan) == "left"
