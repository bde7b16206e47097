"""The datasets that `transrender-convert simulated` writes."""

import csv

import cc3d
import nibabel as nib
import numpy as np
import pytest

from dataset_conversion.sources.simulated import LESION_CYCLE
from nnunetv2_transrender.utils.files import read_json
from tests.support.commands import create_nnunet_variables, run

pytestmark = pytest.mark.slow


def simulate_dataset(root, *options, succeeds=True):
    run("transrender-convert", "simulated", "-d", 1, *options, env=create_nnunet_variables(root), succeeds=succeeds)
    return root / "raw" / "Dataset001_Simulated"


def load_simulated_case(dataset, name):
    files = f"imagesTr/{name}_0000", f"imagesTr/{name}_0001", f"labelsTr/{name}"
    return [nib.load(dataset / f"{file}.nii.gz") for file in files]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return simulate_dataset(tmp_path_factory.mktemp("simulated"), "--cases", len(LESION_CYCLE), "--voxel-mm", 3)


def test_infarcts_are_bright_on_dwi_dark_on_adc_and_inside_the_brain(dataset):
    rows = list(csv.DictReader((dataset / "cases.csv").open(encoding="utf-8-sig")))
    assert tuple(row["lesion"] for row in rows) == LESION_CYCLE
    assert len({row["b_value"] for row in rows}) > 1 and len({row["slice_mm"] for row in rows}) > 1
    volumes, counts = {}, {}
    for row in rows:
        dwi, adc, mask = (image.get_fdata() for image in load_simulated_case(dataset, row["case"]))
        voxel_ml = np.prod(load_simulated_case(dataset, row["case"])[0].header.get_zooms()) / 1000
        brain, lesion = dwi > 0, mask > 0
        assert 950 < brain.sum() * voxel_ml < 2100 and 650 < np.median(adc[brain]) < 1250
        volumes[row["lesion"]], counts[row["lesion"]] = lesion.sum() * voxel_ml, cc3d.connected_components(lesion).max()
        if lesion.any():
            assert dwi[lesion].mean() > 1.1 * dwi[brain].mean() and adc[lesion].mean() < adc[brain].mean()
            assert brain[lesion].all()
    assert volumes["healthy"] == 0 < volumes["lacune"] < 10 < volumes["territory"] and counts["emboli"] > 3


def test_dataset_is_marked_simulated_and_cites_the_template(dataset):
    description = read_json(dataset / "dataset.json")
    assert description["simulated"] is True and list(description["channel_names"].values()) == ["DWI", "ADC"]
    assert "ICBM152" in (dataset / "CITATION.txt").read_text()


def test_case_depends_only_on_seed_and_index(dataset, tmp_path):
    repeated = simulate_dataset(tmp_path, "--cases", 2, "--voxel-mm", 3, "--workers", 1)
    first, second = (load_simulated_case(directory, "simulated0-0002") for directory in (dataset, repeated))
    assert all(np.array_equal(a.dataobj, b.dataobj) for a, b in zip(first, second, strict=True))


def test_existing_dataset_is_not_overwritten(dataset):
    before = sorted(dataset.rglob("*"))
    simulate_dataset(dataset.parents[1], "--cases", 1, succeeds=False)
    assert sorted(dataset.rglob("*")) == before
