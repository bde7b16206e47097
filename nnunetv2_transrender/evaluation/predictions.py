"""Discovery of one model's predictions, in a mask directory or in the folds of an nnU-Net results directory."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from nnunetv2_transrender.data.cases import format_case_list
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.formats import get_image_stem, list_images
from nnunetv2_transrender.models.lookup import FOLD_NAME
from nnunetv2_transrender.models.trained_model import TrainedModel
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory
from nnunetv2_transrender.utils.files import read_json


@dataclass
class Predictions:
    """One model's predicted masks, by case name."""

    name: str
    directory: Path  # where nnU-Net would store dataset.json and plans.json
    mask_paths: dict[str, Path] = field(default_factory=dict)
    case_folds: dict[str, int] = field(default_factory=dict)  # empty for a mask directory
    validated_cases: set[str] | None = None  # None if unknown: then every reference needs a prediction
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    leaked_cases: dict[str, str] = field(default_factory=dict)  # how each case seen in training was recognised

    @property
    def fold_numbers(self) -> list[int]:
        """The folds that have predictions, in ascending order."""
        return sorted(set(self.case_folds.values()))

    def add_warning(self, message: str) -> str:
        """Append `message` to `warnings`, prefixed with the model's name, and return the result."""
        self.warnings.append(warning := f"{self.name}: {message}")
        return warning


def derive_model_names(directories: Sequence[Path]) -> list[str]:
    """Return a distinct name per directory: the shortest path suffixes that differ, or else numbered base names."""
    paths = [directory.resolve() for directory in directories]
    parts = [(fold.parent if (fold := _find_fold_directory(path)) else path).parts for path in paths]
    for length in range(1, max(map(len, parts))):
        names = ["/".join(part[-length:]) for part in parts]
        if len(set(names)) == len(names):
            return names
    return [f"{path.name} ({number})" for number, path in enumerate(paths, start=1)]


def find_predictions(
    name: str, directory: Path, folds: Collection[int] | None = None, prefer: Sequence[str] = ()
) -> Predictions:
    """List the masks of a mask directory, a results directory, one fold, or that fold's validation directory.

    Raises `TransRenderError` if one of `folds` has no predictions, or if two folds predict the same case.
    """
    if fold := _find_fold_directory(directory.resolve()):
        return _collect_folds(name, fold.parent, [fold], folds)
    fold_directories = list(TrainedModel(directory).fold_directories.values())
    if fold_directories and not list_images(directory):
        return _collect_folds(name, directory, fold_directories, folds)
    masks = MaskDirectory(directory)
    return Predictions(name, directory, masks.list_masks(prefer), notes=masks.describe_ignored_files())


def get_required_cases(references: Path, available: set[str], models: Sequence[Predictions]) -> set[str]:
    """Return the cases that the models' folds validated, or else all `available` references.

    Raises `TransRenderError` if one of them lacks a reference, or a prediction of any model.
    """
    fold_models = [model for model in models if model.case_folds]
    for model in fold_models:
        if unknown := (model.mask_paths.keys() | (model.validated_cases or set())) - available:
            raise TransRenderError(
                f"{references} has no reference for {format_case_list(unknown)}, validated by {model.name}"
            )
    required = set().union(*(model.validated_cases or available for model in fold_models)) or available
    hints = ["compare the same folds with --folds"] if len(fold_models) > 1 else []
    for model in models:
        if missing := required - model.mask_paths.keys():
            error = f"{model.directory} has no prediction for {format_case_list(missing)}"
            raise TransRenderError("; ".join([error, *model.warnings, *model.notes, *hints]))
    return required


def read_validated_cases(summary_path: Path) -> set[str] | None:
    """Return the case names in nnU-Net's validation summary.json, or None if it is missing or lacks that list."""
    try:
        files = [entry["prediction_file"] for entry in read_json(summary_path)["metric_per_case"]]
    except (FileNotFoundError, KeyError, TypeError):
        return None
    # A Windows path splits at both separators, so the platform of the training does not matter.
    return {
        name for file in files if (name := get_image_stem(PureWindowsPath(file).name) or PureWindowsPath(file).stem)
    }


def _find_fold_directory(path: Path) -> Path | None:
    """Return the fold directory if `path` is a validated fold or its validation directory."""
    fold = path.parent if path.name == "validation" else path
    return fold if FOLD_NAME.fullmatch(fold.name) and (fold / "validation").is_dir() else None


def _collect_folds(name: str, results: Path, directories: list[Path], folds: Collection[int] | None) -> Predictions:
    """Merge the validation masks of the fold `directories`, or only those of `folds`."""
    model = Predictions(name, results, validated_cases=set())
    for directory in directories:
        if directory.name == "fold_all":
            model.notes.append(f"{name}: fold_all is left out, since nnU-Net validates it on its own training cases")
            continue
        fold = int(directory.name.removeprefix("fold_"))
        if folds is not None and fold not in folds:
            continue
        if (directory / "validation").is_dir():
            _add_fold(model, fold, directory / "validation")
        else:
            model.add_warning(f"{directory.name} is left out, since it has not been validated yet")

    if missing := sorted(set(folds or ()) - set(model.fold_numbers)):
        raise TransRenderError(f"{results} has no validation predictions for fold {', '.join(map(str, missing))}")
    if not model.case_folds:
        raise TransRenderError("; ".join([f"{results} has no validation predictions", *model.warnings, *model.notes]))
    return model


def _add_fold(model: Predictions, fold: int, validation: Path) -> None:
    """Add the masks and validated cases of one fold's `validation` directory to `model`."""
    masks = MaskDirectory(validation).list_masks()
    if duplicates := masks.keys() & model.mask_paths.keys():
        raise TransRenderError(
            f"fold {fold} and a previous fold of {model.directory} both predict {format_case_list(duplicates)}; "
            "choose folds with --folds"
        )
    model.mask_paths |= masks
    model.notes += MaskDirectory(validation).describe_ignored_files()
    model.case_folds |= dict.fromkeys(masks, fold)

    if (validated := read_validated_cases(validation / "summary.json")) is None:
        model.validated_cases = None
        model.add_warning(f"fold_{fold} lacks the summary.json that nnU-Net writes when validation completes")
    elif model.validated_cases is not None:
        model.validated_cases |= validated
