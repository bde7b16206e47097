import shutil

import numpy as np
import pytest

from nnunetv2_transrender.data.dataset import Dataset
from nnunetv2_transrender.data.pacs import write_case_table
from tests.support.image_writers import save_in_format
from tests.support.pacs_export import AFFINE, write_study


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zip", "table"])
def test_export_is_converted_with_the_case_names_of_prediction(source, tmp_path, convert_in_process, kind):
    rng, mask = np.random.default_rng(0), np.pad(np.ones((2, 2, 1), np.uint8), 1)
    for patient, date in (("QX1", "20250101"), ("QX1", "20250201"), ("QX2", "20250301")):
        write_study(source, patient, date, ("trace", "adc"), *rng.integers(1, 999, (2, *mask.shape)))
    write_study(source, "QX3", "20250401", ("t2",))
    cases = Dataset.from_export(source, ["DWI", "ADC"]).cases
    expected = {case.name: (case.subject, case.columns["date"]) for case in cases if not case.error}
    for name in expected:
        save_in_format(tmp_path / "masks" / f"{name}.nii.gz", mask, AFFINE)
    write_case_table(tmp_path / "cases.csv", cases, ["DWI", "ADC"])
    is_zip = kind == "zip"
    arguments = (
        ("dicom", shutil.make_archive(tmp_path / "export", "zip", source)) if is_zip else (kind, tmp_path / "cases.csv")
    )
    output = convert_in_process(1, *arguments, "--masks", tmp_path / "masks")
    assert {name: (row["subject"], row["date"]) for name, row in output.load_rows().items()} == expected
    assert len(output.list_images("imagesTr")) == 6 and len(set(output.load_column("group").values())) == 2
