"""`predict_folder` preserves existing files, and records the correct model for each mask."""

import copy
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import pytest
from filelock import FileLock

from nnunetv2_transrender.errors import FailedCasesError, TransRenderError
from nnunetv2_transrender.inference.folder import predict_folder
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory
from tests.support.commands import start
from tests.support.masks import read_csv_rows, save_array
from tests.support.workspace import load_voxels

pytestmark = pytest.mark.slow


@pytest.fixture
def scans(patient, tmp_path):
    (tmp_path / "scans").mkdir()
    for case in "ab":
        for index, scan in enumerate(patient):
            shutil.copy(scan.get_filename(), tmp_path / "scans" / f"{case}_000{index}.nii.gz")
    return tmp_path / "scans"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def other_predictor(predictor):
    other_predictor = copy.copy(predictor)
    other_predictor.identity = predictor.identity.model_copy(update={"id": "0123", "name": "Other"})
    return other_predictor


def read_contents(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def read_provenances(directory):
    return {
        name: MaskDirectory(directory).find_provenance(mask)
        for name, mask in MaskDirectory(directory).list_masks().items()
    }


def invert_mask(file):
    save_array(file, 1 - load_voxels(file), nib.load(file).affine)
    return file.read_bytes()


def copy_patient(directory, trained, index, suffix=""):
    """Copy the channels of phantom `index` to files named dwi and adc, and return their paths."""
    directory.mkdir(parents=True, exist_ok=True)
    files = sorted((trained.raw / "imagesTr").iterdir())[2 * index :]
    return {
        key: shutil.copy(file, directory / f"{key}{suffix}.nii.gz")
        for key, file in zip(("dwi", "adc"), files, strict=False)
    }


def list_mask_files(directory):
    return sorted(file.name for file in directory.glob("*.nii*"))


def test_references_and_datasets_are_never_overwritten(trained, predictor, tmp_path):
    dataset = shutil.copytree(trained.raw, tmp_path / "dataset")
    before = read_contents(dataset)
    for directory, file in ((dataset / "labelsTr", "nii.gz and 5 more"), (dataset, "dataset.json")):
        with pytest.raises(TransRenderError, match=f"{file}: .* edited, accepted or written by another program"):
            predict_folder(predictor, dataset / "imagesTr", directory)
    scans = dict(zip(("dwi", "adc"), sorted((dataset / "imagesTr").iterdir()), strict=False))
    with pytest.raises(TransRenderError, match="same name as the scan"):
        predict_folder(predictor, scans, scans["adc"], replace_any=True)
    assert read_contents(dataset) == before


def test_edited_mask_is_replaced_only_with_replace_any(predictor, scans, output):
    predict_folder(predictor, scans, output, num_parts=2, part_id=1)
    assert list_mask_files(output) == ["b.nii.gz"]
    (output / "b.nii.gz").write_text("corrected")

    predict_folder(predictor, scans, output, overwrite=False)
    assert {name: record.edited for name, record in read_provenances(output).items()} == {"a": False, "b": True}
    with pytest.raises(TransRenderError, match=r"b.nii.gz: it was edited.*--overwrite"):
        predict_folder(predictor, scans, output)
    assert (output / "b.nii.gz").read_text() == "corrected"

    predict_folder(predictor, scans, output, replace_any=True)
    assert (output / "b.nii.gz").read_bytes() == (output / "a.nii.gz").read_bytes()
    assert [file.read_text() for file in output.glob("replaced/*/*")] == ["corrected"]


def test_mask_edited_during_run_is_preserved(predictor, scans, output):
    def edit_and_predict(scan, **options):
        (output / "b.nii.gz").write_text("corrected")
        return predictor.segment_scan(scan, **options)

    predict_folder(predictor, scans, output)
    interfering = copy.copy(predictor)
    interfering.segment_scan = edit_and_predict
    with pytest.raises(FailedCasesError, match=r"b: Cannot overwrite"):
        predict_folder(interfering, scans, output)
    assert (output / "b.nii.gz").read_text() == "corrected"


def test_single_file_outputs_do_not_conflict(predictor, other_predictor, patient, tmp_path, output):
    scans = {name: tmp_path / "P7" / f"{name}.nii.gz" for name in ("dwi", "adc")}
    (tmp_path / "P7").mkdir()
    for scan, file in zip(patient, scans.values(), strict=True):
        shutil.copy(scan.get_filename(), file)
    predict_folder(predictor, scans, output)
    predict_folder(other_predictor, scans, output / "a.nii")
    predict_folder(other_predictor, scans, output / "a.nii.gz")
    predict_folder(predictor, scans, output / "a.nii.gz", overwrite=False)
    assert list_mask_files(output) == ["P7.nii.gz", "a.nii", "a.nii.gz"]
    assert MaskDirectory(output).find_provenance(output / "a.nii.gz").model == predictor.identity


def test_masks_of_different_models_are_not_mixed(predictor, other_predictor, scans, output):
    predict_folder(other_predictor, scans, output, save_probabilities=True)
    with pytest.raises(TransRenderError, match=r"masks of another model \(Other, fold 0"):
        predict_folder(predictor, scans, output, overwrite=False)
    predict_folder(predictor, scans, output)
    assert list_mask_files(output) == ["a.nii.gz", "b.nii.gz"] and not list(output.glob("*.npz"))

    for file in scans.glob("a_*"):
        file.unlink()
    with pytest.raises(TransRenderError, match=r"such as a.nii.gz"):
        predict_folder(other_predictor, scans, output)


def test_failed_case_keeps_previous_mask_and_provenance(predictor, other_predictor, scans, output):
    predict_folder(other_predictor, scans, output)
    (scans / "a_0001.nii.gz").unlink()
    with pytest.raises(FailedCasesError, match="needs a_0000, a_0001, but the directory has a_0000"):
        predict_folder(predictor, scans, output, report=True)
    models = {row["case"]: row["model"] for row in read_csv_rows(output / "report/volumes.csv")}
    assert models == {"a": "Other", "b": predictor.identity.name}

    (scans / "b_0001.nii.gz").unlink()
    with pytest.raises(FailedCasesError):
        predict_folder(predictor, scans, output / "new", report=True)
    assert [row["status_reason"] for row in read_csv_rows(output / "new/report/volumes.csv")] == ["missing_scan"] * 2


def test_numbered_scan_files_yield_separate_masks(trained, predictor, tmp_path, output):
    for index in (1, 2):
        predict_folder(predictor, copy_patient(tmp_path / "in", trained, index, f"_000{index}"), output)
    assert list_mask_files(output) == ["dwi_0001.nii.gz", "dwi_0002.nii.gz"]


@pytest.mark.parametrize("options", [{}, {"overwrite": False}, {"refresh": True}], ids=str)
@pytest.mark.parametrize("corrected", [False, True])
def test_mask_of_another_patient_is_never_replaced_or_reused(trained, predictor, tmp_path, output, options, corrected):
    anna, bob = (copy_patient(tmp_path / name / "nifti", trained, index) for index, name in enumerate(("anna", "bob")))
    predict_folder(predictor, anna, output)
    before = invert_mask(output / "nifti.nii.gz") if corrected else (output / "nifti.nii.gz").read_bytes()
    with pytest.raises(TransRenderError, match=r"mask of another scan|Cannot overwrite"):
        predict_folder(predictor, bob, output, **options)
    assert (output / "nifti.nii.gz").read_bytes() == before


def test_changed_scans_are_predicted_again_and_previous_mask_is_backed_up(trained, predictor, tmp_path, output, capsys):
    predict_folder(predictor, scans := copy_patient(tmp_path / "p", trained, 0), output)
    before = (output / "p.nii.gz").read_bytes()
    predict_folder(predictor, copy_patient(tmp_path / "p", trained, 0), output, overwrite=False)  # copied, but the same
    assert capsys.readouterr().out.count(" mL ") == 1
    assert scans == copy_patient(tmp_path / "p", trained, 1)
    predict_folder(predictor, scans, output, overwrite=False)
    assert (output / "p.nii.gz").read_bytes() != before == next(output.glob("replaced/*/p.nii.gz")).read_bytes()


def test_nnunetv2_predict_outputs_are_protected(trained, predictor, scans, output, capsys):
    output.mkdir()
    for name in ("dataset.json", "plans.json"):
        shutil.copy(trained.get_model_directory() / name, output)
    (output / "a.nii.gz").write_text("corrected")
    before = read_contents(output)
    with pytest.raises(TransRenderError, match=r"a.nii.gz and 2 more: they were edited"):
        predict_folder(predictor, scans, output)
    predict_folder(predictor, scans, output, overwrite=False)
    assert before.items() <= read_contents(output).items() and "not predicted here: case a" in capsys.readouterr().out
    assert (read_provenances(output)["a"], read_provenances(output)["b"].model) == (None, predictor.identity)


@pytest.mark.parametrize("is_separate_file", [False, True])
def test_refresh_replaces_predictions_and_lists_edited_masks(trained, other_predictor, scans, output, is_separate_file):
    predict_folder(other_predictor, scans, output)
    file = shutil.copy(output / "b.nii.gz", output / "b.nii") if is_separate_file else output / "b.nii.gz"
    if is_separate_file:
        nib.save(nib.load(output / "b.nii.gz"), file)
    corrected = invert_mask(file)
    log = trained.run("transrender", "predict", "-d", 1, "-i", scans, "-o", output, "--refresh", "--report")
    assert "Kept, as corrected, accepted or not predicted here: case b\n" in log and file.read_bytes() == corrected
    rows = [
        (row["case"], row["model"] == "Other", row["edited"]) for row in read_csv_rows(output / "report/volumes.csv")
    ]
    assert rows == [("a", False, "no"), ("b", True, "yes")] and MaskDirectory(output).list_masks()["b"] == file


def test_report_is_removed_only_if_a_mask_changes(predictor, other_predictor, scans, output):
    predict_folder(predictor, scans, output, report=True)
    predict_folder(predictor, scans, output, refresh=True)
    assert (output / "report/volumes.csv").exists()
    predict_folder(other_predictor, scans, output, refresh=True)
    assert not list(output.glob("report/[!.]*"))


def test_refresh_of_a_copied_directory_replaces_only_unreviewed_masks(predictor, other_predictor, scans, output):
    predict_folder(other_predictor, scans, output)
    shutil.rmtree(output / ".transrender")
    correction = shutil.copy(output / "b.nii.gz", output / "b.nii.gz.nii.gz")
    invert_mask(correction)
    predict_folder(predictor, scans, output, refresh=True)
    states = {name: (record.model, record.edited) for name, record in read_provenances(output).items()}
    assert states == {"a": (predictor.identity, False), "b": (other_predictor.identity, True)}


def test_each_mask_format_keeps_its_provenance(predictor, patient, output):
    for name in ("x.nii.gz", "x.seg.nrrd", "x.nii.gz"):
        predict_folder(predictor, dict(zip("01", patient, strict=True)), output / name)
    assert sorted(path.name for path in output.glob("[!.]*")) == ["x.nii.gz", "x.seg.nrrd"]
    assert not read_provenances(output)["x"].edited


@pytest.mark.parametrize("thread_count", [1, 2])
def test_report_includes_all_masks_in_directory(trained, predictor, tmp_path, output, thread_count):
    patients = [copy_patient(tmp_path / name, trained, index) for index, name in enumerate("pq")]
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(lambda scans: predict_folder(predictor, scans, output, render_points=True), patients))
    assert [row["case"] for row in read_csv_rows(output / "report/volumes.csv")] == ["p", "q"]
    assert len(list(output.glob("report/*_points.png"))) == 2  # only a run that has the scans can draw these


def test_training_paths_are_not_copied_to_output(predictor, scans, output):
    child = copy.copy(predictor)
    child.plans_manager = copy.deepcopy(predictor.plans_manager)
    child.plans_manager.plans["configurations"]["2d"]["transrender"]["start_from"] = "/home/ward7/parent.zip"
    predict_folder(child, scans, output)
    assert b"ward7" not in b"".join(read_contents(output).values())


def test_sigint_prints_single_line(trained, output):
    process = start(
        "transrender", "predict", "-m", trained.get_model_directory(), "-i", trained.raw / "imagesTr", "-o", output
    )
    assert any(line.startswith("Model ") for line in process.stdout)
    process.send_signal(signal.SIGINT)
    assert process.communicate()[0].splitlines()[-1] == "transrender: interrupted"


def test_staging_directories_are_removed_unless_locked(predictor, scans, output):
    stale, locked = (output / ".transrender" / name for name in (".partial-1", ".partial-2"))
    for directory in (stale, locked):
        directory.mkdir(parents=True)
    with FileLock(locked / "running.lock"):
        predict_folder(predictor, scans, output)
    assert locked.exists() and not stale.exists()
    predict_folder(predictor, scans, output)
    assert not list(output.rglob(".partial-*"))


@pytest.mark.parametrize(
    ("source", "destination", "options", "message"),
    [
        (".", "out", {}, "has no scans"),
        ("scans", "scans/.", {}, "must differ"),
        ("scans", "out", {"num_parts": 2, "part_id": 2}, "part ID cannot be 2"),
        ("scans", "mask.nii.gz", {}, "2 cases, so the output must be a directory"),
        ("scans/a_0000.nii.gz", "out", {}, "Name each: dwi=SCAN adc=SCAN"),
        ({"dwi": "a", "flair": "b"}, "out", {}, "'flair' is not one of the model's"),
        ({"dwi": "a", "DWI": "b"}, "out", {}, "given twice"),
        ({"dwi": "a"}, "out", {}, "No scan is given for ADC"),
        ({"dwi": "a", "adc": "b"}, "mask.mgz", {}, "must end in"),
    ],
)
def test_invalid_arguments_raise_and_write_nothing(
    predictor, scans, monkeypatch, source, destination, options, message
):
    monkeypatch.chdir(scans.parent)
    with pytest.raises(TransRenderError, match=message):
        predict_folder(predictor, source, destination, **options)
    assert list(scans.parent.iterdir()) == [scans]
