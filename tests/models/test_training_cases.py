import shutil

import nibabel as nib
import numpy as np
import pytest
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor

from nnunetv2_transrender.data import dataset as datasets
from nnunetv2_transrender.data import planned_dataset
from nnunetv2_transrender.data.cases import Case, normalize_subject_id
from nnunetv2_transrender.data.dataset import Dataset
from nnunetv2_transrender.data.planned_dataset import PlannedDataset
from nnunetv2_transrender.imaging.signatures import compute_mask_digest, compute_scan_signature
from nnunetv2_transrender.migrations.records import hash_patient_keys
from nnunetv2_transrender.models.checkpoint import FINAL
from nnunetv2_transrender.models.training_cases import (
    CaseFingerprint,
    TrainingCaseIndex,
    compute_fingerprints,
    pseudonymize_fingerprints,
    read_secret_keys,
)
from tests.support.duplicate_scans import make_duplicate_scan, make_registered_scan
from tests.support.synthetic_scans import load_stored_voxels, save_test_nifti

NAMES = [f"sub-strokecase000{number}" for number in range(1, 7)]


def make_fingerprint(name, patient, dataset="", *, scan=True, mask=True, **row):
    """Return a fingerprint whose content is seeded by `patient`, and whose scan is re-encoded on each call."""
    voxels = make_registered_scan(np.random.default_rng(patient))
    scans = [
        compute_scan_signature(make_duplicate_scan(voxels, np.random.default_rng(list(f"{name}{dataset}".encode()))))
    ]
    return CaseFingerprint.from_case(
        Case(name, columns=row), dataset, scans * scan, compute_mask_digest(voxels > 600) if mask else ""
    )


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    (model := tmp_path_factory.mktemp("results") / "Dataset001_Ours" / "model").mkdir(parents=True)
    fingerprints = pseudonymize_fingerprints(
        [make_fingerprint(f"c{number}", number, "Ours", subject=f"p{number}") for number in range(4)], model
    )
    return TrainingCaseIndex(fingerprints, keys=read_secret_keys(model))


def get_overlap_statuses(index, *queries):
    overlap = index.match_fingerprints(queries)
    return overlap.seen | dict.fromkeys(overlap.suspect, "suspect")


def test_renamed_copy_and_other_visits_of_its_subject_match(index):
    queries = [
        make_fingerprint("x", 1, subject="a"),
        make_fingerprint("y", 7, subject="a"),
        make_fingerprint("z", 8),
        make_fingerprint("w", 2, scan=False),
    ]
    assert get_overlap_statuses(index, *queries) == {"x": "scan", "y": "group", "w": "mask"}


def test_identical_mask_matches_despite_changed_scan(index):
    changed = make_fingerprint("c1", 20, "Corrected").model_copy(update={"mask": index.trained[1].mask})
    assert get_overlap_statuses(index, changed, make_fingerprint("c2", 21, "Corrected")) == {"c1": "mask", "c2": "case"}


@pytest.mark.parametrize("dataset", ["Ours", "Theirs", ""])
def test_reused_name_or_subject_with_other_scan_is_suspect(index, dataset):
    queries = [
        make_fingerprint("c1", 11, dataset),
        make_fingerprint("later", 12, dataset, subject="P-02"),
        make_fingerprint("new", 13, dataset),
    ]
    assert get_overlap_statuses(index, *queries) == {"c1": "suspect", "later": "suspect"}


def test_names_match_if_content_or_dataset_confirms_them(index):
    assert get_overlap_statuses(index, make_fingerprint("later", 9, subject="P3"), make_fingerprint("c0", 0)) == {
        "c0": "scan",
        "later": "group",
    }
    assert get_overlap_statuses(index, make_fingerprint("later", 9, "Ours", subject="P3")) == {"later": "group"}
    assert get_overlap_statuses(index, make_fingerprint("c1", 9, "Ours", scan=False)) == {"c1": "case"}


def test_name_only_fingerprints_match_in_own_dataset_and_are_suspect_elsewhere():
    old = TrainingCaseIndex([CaseFingerprint.from_case(Case(name), "Ours") for name in ("a", "sub-1_ses-1")])
    queries = [make_fingerprint(name, number, "Ours") for number, name in enumerate(["a", "b", "sub-1_ses-2"])]
    assert get_overlap_statuses(old, *queries) == {"a": "case", "sub-1_ses-2": "group"}
    assert get_overlap_statuses(old, make_fingerprint("a", 0, "Theirs")) == {"a": "suspect"}


def test_missing_key_matches_content_only_and_warns(index):
    overlap = TrainingCaseIndex(index.trained).match_fingerprints(
        [make_fingerprint("x", 1), make_fingerprint("c2", 30, "Ours", subject="p2")]
    )
    assert (overlap.seen, overlap.suspect) == ({"x": "scan"}, [])
    assert "could not be compared" in overlap.format_warning()


@pytest.mark.slow
def test_checkpoint_contains_no_plain_or_guessable_id(workspace):
    rows = "".join(f"{name},MRN770010{number}\n" for number, name in enumerate(NAMES))
    (workspace.raw / "cases.csv").write_text(f"case,subject\n{rows}")
    record = workspace.train().record
    ids = [*NAMES, *(f"MRN770010{number}" for number in range(6))]
    guesses = [
        *ids,
        *hash_patient_keys(form for name in ids for form in (name, normalize_subject_id(name), f"case:{name}")),
    ]
    content = (workspace.get_fold_directory() / FINAL).read_bytes()[: 10**6]  # the weights follow
    assert record.seen[0].name.encode() in content
    assert not [
        word
        for word in (*guesses, *read_secret_keys(workspace.get_model_directory()).values())
        if word.encode() in content
    ]


@pytest.mark.slow
def test_fingerprints_are_cached_and_need_no_raw_data(workspace, monkeypatch):
    files = {name: sorted(workspace.raw.glob(f"imagesTr/{name}_*")) for name in NAMES}
    renamed = Dataset(Case(f"x{name[-1]}", dict(zip("ab", files[name], strict=True))) for name in NAMES)
    queries = compute_fingerprints(renamed, (case.name for case in renamed.cases))
    (workspace.raw / "transrender_digests.json").unlink()

    def fingerprint_and_cache():
        fingerprints = compute_fingerprints(dataset := PlannedDataset(workspace.plans_file), NAMES[:2])
        dataset.digests.save(workspace.preprocessed)
        return fingerprints

    for _ in range(2):
        fingerprints = fingerprint_and_cache()
        assert TrainingCaseIndex(fingerprints).match_fingerprints(queries).seen == {"x1": "scan", "x2": "scan"}
        with monkeypatch.context() as patch:
            for module in (datasets, planned_dataset):
                patch.setattr(module, "compute_scan_signature", None)
            assert fingerprint_and_cache() == fingerprints
        shutil.rmtree(workspace.raw, ignore_errors=True)


@pytest.mark.slow
def test_data_digest_changes_with_one_voxel_but_not_with_repeated_preprocessing(workspace):
    def preprocess_and_digest():
        dataset = PlannedDataset(workspace.plans_file)
        for path in (data := workspace.preprocessed / "nnUNetPlans_2d").glob(f"{NAMES[0]}*"):
            path.unlink()
        planned = dataset.plans, dataset.get_configuration(), dataset.description
        images = sorted(map(str, workspace.raw.glob(f"imagesTr/{NAMES[0]}_*")))
        DefaultPreprocessor(False).run_case_save(str(data / NAMES[0]), images, str(mask_path), *planned)
        return dataset.compute_data_digest("2d")

    mask_path = workspace.raw / "labelsTr" / f"{NAMES[0]}.nii.gz"
    before = PlannedDataset(workspace.plans_file).compute_data_digest("2d")
    assert preprocess_and_digest() == before
    mask = load_stored_voxels(mask_path).copy()
    mask[tuple(np.argwhere(mask)[0])] = 0
    save_test_nifti(mask_path, mask, nib.load(mask_path).affine)
    assert preprocess_and_digest() != before
