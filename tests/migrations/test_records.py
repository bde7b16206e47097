from nnunetv2_transrender.data.cases import Case
from nnunetv2_transrender.migrations.records import migrate_case_names, migrate_tuning
from nnunetv2_transrender.models.training_cases import CaseFingerprint


def test_tuning_without_folds_covers_all_trained_folds():
    tuning = {"weights": {"0": "a", "1": "b"}}
    assert migrate_tuning(tuning)["folds"] == migrate_tuning(tuning | {"folds": []})["folds"] == ["0", "1"]
    assert migrate_tuning(tuning | {"folds": ["1"]})["folds"] == ["1"]
    assert migrate_tuning("damaged") == "damaged"


def test_migrated_name_equals_current_fingerprint():
    (stored,) = migrate_case_names(["sub-1_ses-2"], "Stroke")
    assert CaseFingerprint.model_validate(stored) == CaseFingerprint.from_case(Case("sub-1_ses-2"), "Stroke")
