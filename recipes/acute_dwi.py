"""The recipe of `acute-dwi`: train on simulated heads, then on SOOP's patients with simulated heads mixed in."""

import numpy as np

from dataset_conversion.sources.soop import CITATION
from nnunetv2_transrender.imaging.formats import list_images
from recipes.bundling import bundle_model
from recipes.scoring import describe_dice, describe_dice_by_size, score_masks
from recipes.variants import make_other_diffusion_scan, read_image, write_cases
from recipes.workspace import read_table

SIMULATED, SOOP, MIXED = "Dataset001_Simulated", "Dataset002_SOOP", "Dataset003_SOOPAndSimulated"
PIXEL_MM = 1.6
GRID = {"spacing": [PIXEL_MM] * 2, "use_mask_for_norm": [True, True]}
SETTINGS = {"context": 1, "channel_dropout": 0.25}
FINE_TUNING_SETTINGS = {"iterations_per_epoch": 150, "learning_rate": 1e-3, "transformer_learning_rate": 2e-4}
SIMULATED_CASE_COUNT = 162
MIXED_IN_CASE_COUNT = 54  # without simulated heads, fine-tuning forgets emboli and healthy brains
VARIANT_COUNT = 3
FOLD_COUNT = 2
SIZE_LIMITS_ML = (10, 100)


def rebuild_model(workspace, table):
    """Pretrain, cross-validate the fine-tuning on the patients of `table`, and then fine-tune on all of them."""
    workspace.convert(SIMULATED, source=lambda: ("simulated", "--cases", SIMULATED_CASE_COUNT, "--voxel-mm", 2))
    heads = sorted(list_images(workspace.get_raw_directory(SIMULATED) / "labelsTr"))
    workspace.preprocess(SIMULATED, splits=[{"train": heads[1:], "val": heads[:1]}], patch_size=[96, 96], **GRID)
    workspace.train(SIMULATED, "simulated", 0, epochs=6, **SETTINGS)

    patients = sorted(read_table(table), key=lambda patient: _measure_lesion(patient["mask"]))
    folds = [patients[fold::FOLD_COUNT] for fold in range(FOLD_COUNT)]
    _prepare_mixed_dataset(workspace, table, folds, heads[:MIXED_IN_CASE_COUNT])
    parent = str(workspace.get_model_directory(SIMULATED, "simulated"))
    settings = SETTINGS | FINE_TUNING_SETTINGS | {"start_from": parent}
    for fold, held_out in enumerate(folds):
        workspace.train(MIXED, "validated", fold, epochs=2, **settings)
        model = workspace.get_model_directory(MIXED, "validated")
        workspace.predict("masks", fold, model=model, cases=held_out, channels=["dwi", "adc"])
        workspace.predict("masks_without_adc", fold, model=model, cases=held_out, channels=["dwi"])

    workspace.train(MIXED, "final", "all", epochs=4, **settings)
    scores = list(_describe_scores(workspace.directory, patients))
    bundle_model(workspace.get_model_directory(MIXED, "final"), workspace.directory / "acute-dwi", scores, CITATION)


def _measure_lesion(mask_path):
    mask, spacing = read_image(mask_path)
    return np.count_nonzero(mask) * spacing.prod()


def _prepare_mixed_dataset(workspace, table, folds, heads):
    """Convert and preprocess the stripped patients of `table`, their variants, and the simulated `heads`."""
    workspace.convert(SOOP, source=lambda: ("table", table, "--strip-skull"))
    names = [[patient["case"] for patient in fold] for fold in folds]

    def write_mixed_cases():
        cases = _generate_cases(workspace, sorted(name for fold in names for name in fold), heads)
        return "table", write_cases(workspace.directory / "variants", ["DWI", "ADC", "mask"], cases), "--strip-skull"

    workspace.convert(MIXED, source=write_mixed_cases)
    cases = [[case for name in fold for case in _list_case_names(name)] for fold in names]
    # A fold has fewer patients, so it takes proportionally fewer heads.
    mixed_in = heads[: len(heads) * (FOLD_COUNT - 1) // FOLD_COUNT]
    splits = [
        {"train": [*mixed_in, *(case for other in cases if other is not fold for case in other)], "val": fold}
        for fold in cases
    ]
    workspace.preprocess(MIXED, splits=splits, patch_size=[128, 96], **GRID)


def _list_case_names(patient_name):
    return [patient_name, *(f"{patient_name}-variant{index}" for index in range(VARIANT_COUNT))]


def _generate_cases(workspace, patient_names, heads):
    """Yield the cases of the mixed dataset, as `write_cases` takes them."""

    def read_case(dataset, name):
        files = f"imagesTr/{name}_0000", f"imagesTr/{name}_0001", f"labelsTr/{name}"
        images = [read_image(workspace.get_raw_directory(dataset) / f"{file}.nii.gz") for file in files]
        return images[0][1], [voxels for voxels, _ in images]

    for name in heads:
        yield name, name, *read_case(SIMULATED, name)
    rng = np.random.default_rng(0)
    for name in patient_names:
        spacing, images = read_case(SOOP, name)
        yield name, name, spacing, images
        for variant in _list_case_names(name)[1:]:
            yield variant, name, *make_other_diffusion_scan(*images, spacing, PIXEL_MM, rng)


def _describe_scores(directory, patients):
    yield (
        f"These weights trained on {len(patients)} patients of one hospital. The other training cases are their "
        f"variants and simulated heads. The scores are from a {FOLD_COUNT}-fold cross-validation of the recipe, which "
        "was chosen on those patients."
    )
    dice, volumes_ml = score_masks(directory.glob("masks/fold_*"), patients)
    yield describe_dice("From DWI and ADC", dice)
    yield from describe_dice_by_size(dice, volumes_ml, SIZE_LIMITS_ML)
    yield describe_dice("From DWI alone", score_masks(directory.glob("masks_without_adc/fold_*"), patients)[0])
