"""The recipe of `chronic-t1`: train on ARC's scans in MNI space, then on those and a native-like variant of each."""

import numpy as np

from dataset_conversion.sources.arc import CITATION
from nnunetv2_transrender.data.planned_dataset import SPLITS_FILE
from nnunetv2_transrender.utils.files import read_json
from recipes.bundling import bundle_model
from recipes.scoring import describe_dice, describe_dice_by_size, score_masks
from recipes.variants import make_native_t1, read_image, write_cases
from recipes.workspace import read_table

ORIGINAL, MIXED = "Dataset001_ARC", "Dataset002_ARCNative"
GRID = {"spacing": [2.0, 2.0], "patch_size": [96, 80], "use_mask_for_norm": [False]}
VARIANT_SUFFIX = "-native"
SIZE_LIMITS_ML = (30, 100)


def rebuild_model(workspace, table):
    """Train on the patients of `table` outside fold 0, score that fold, and then train on all patients."""
    patients = read_table(table)
    workspace.convert(ORIGINAL, source=lambda: ("table", table))
    splits = read_json(workspace.get_raw_directory(ORIGINAL) / SPLITS_FILE)
    workspace.preprocess(ORIGINAL, splits=splits, **GRID)
    workspace.train(ORIGINAL, "fast", 0, epochs=7, context=1)

    def write_mixed_cases():
        cases = _generate_cases(patients)
        return "table", write_cases(workspace.directory / "variants", ["T1", "mask"], cases), "--strip-skull"

    workspace.convert(MIXED, source=write_mixed_cases)
    split = {part: [*names, *(name + VARIANT_SUFFIX for name in names)] for part, names in splits[0].items()}
    workspace.preprocess(MIXED, splits=[split], **GRID)
    parent = str(workspace.get_model_directory(ORIGINAL, "fast"))
    rates = {"learning_rate": 1.5e-3, "transformer_learning_rate": 3e-4}
    workspace.train(MIXED, "validated", 0, epochs=9, context=2, start_from=parent, **rates)

    validated = workspace.get_model_directory(MIXED, "validated")
    held_out = [patient for patient in patients if patient["case"] in splits[0]["val"]]
    workspace.predict("masks", 0, model=validated, cases=held_out, channels=["T1"])
    workspace.train(MIXED, "final", "all", epochs=2, context=2, start_from=str(validated))
    scores = list(_describe_scores(workspace.directory, held_out, len(patients)))
    bundle_model(workspace.get_model_directory(MIXED, "final"), workspace.directory / "chronic-t1", scores, CITATION)


def _generate_cases(patients):
    """Yield each patient's scan and its variant, as `write_cases` takes them."""
    for index, patient in enumerate(patients):
        name, (t1, spacing), (mask, _) = patient["case"], read_image(patient["T1"]), read_image(patient["mask"])
        yield name, name, spacing, [t1, mask]
        yield name + VARIANT_SUFFIX, name, *make_native_t1(t1, mask, spacing, np.random.default_rng(index))


def _describe_scores(directory, held_out, patient_count):
    yield (
        f"These weights trained on {patient_count} patients, whose lesions are on the left and mostly large, and on a "
        "variant of each scan. The scores are from one held-out fold, before the last stage of training. The recipe "
        "was chosen on that fold."
    )
    dice, volumes_ml = score_masks(directory.glob("masks/fold_*"), held_out)
    yield describe_dice("All lesions", dice)
    yield from describe_dice_by_size(dice, volumes_ml, SIZE_LIMITS_ML)
