"""Overlay images of the worst, median and best cases, with the outlines of the reference and the predictions."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from nnunetv2_transrender.data.cases import Case
from nnunetv2_transrender.evaluation.scoring import Evaluation
from nnunetv2_transrender.imaging.grid import compute_bounding_box, match_mask, reorient_to_ras
from nnunetv2_transrender.imaging.overlay import (
    LESION_COLOUR,
    SKY_BLUE,
    MaskLayer,
    add_caption,
    draw_overlay,
    tile_images,
)
from nnunetv2_transrender.imaging.volume import ImageError, Volume
from nnunetv2_transrender.reports.figures import find_head_box
from nnunetv2_transrender.reports.numbers import format_number

OUTLINE_COLOURS = {"reference": SKY_BLUE, "prediction": LESION_COLOUR}
OUTLINE_DESCRIPTION = "the blue outline is the reference, the orange one the prediction"
GALLERY_TILE_SIZE = 400
MAX_TILES_PER_ROW = 5
VOLUME_COLUMNS = ("reference_volume_ml", "predicted_volume_ml")


@dataclass(frozen=True)
class ExampleCase:
    """The overlay image of one case, and the `rank` that selected it, such as "Worst"."""

    rank: str
    case: str
    image: Image.Image
    note: str  # why the scan is not shown; empty if it is


class Gallery:
    """Draws an evaluation's example cases. Reads each scan on first use, and caches only the displayed slices."""

    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation = evaluation
        self._models = [model.name for model in evaluation.models]
        self._backgrounds: dict[int, tuple[dict[str, Volume], str]] = {}

    def draw_examples(self, model: str, label: str) -> list[ExampleCase]:
        """Draw the worst, median and best case of `model` by Dice."""
        ranks = self._rank_cases([model], label).items()
        return [self._make_example(rank, index, self._draw_prediction(index, model, label)) for rank, index in ranks]

    def draw_side_by_side(self, label: str) -> list[ExampleCase]:
        """Draw all models on the worst, median and best case by mean Dice, and on the case where they differ most."""
        ranks = self._rank_cases(self._models, label)
        if (dice_range := np.ptp(self._get_dice(self._models, label), axis=0)).any():
            ranks["Most different"] = int(dice_range.argmax())
        examples = []
        for rank, index in ranks.items():
            layer = self._evaluation.display_slices[index][label].unpack_masks()[0], OUTLINE_COLOURS["reference"]
            tiles = [self._draw_tile(index, label, [layer], "Reference", self._evaluation.cases[index].name)]
            tiles += [self._draw_prediction(index, model, label) for model in self._models]
            rows = [tiles[start : start + MAX_TILES_PER_ROW] for start in range(0, len(tiles), MAX_TILES_PER_ROW)]
            examples.append(self._make_example(rank, index, tile_images(rows)))
        return examples

    def _rank_cases(self, models: list[str], label: str) -> dict[str, int]:
        """Return the worst, median and best case index by mean Dice, skipping cases whose masks are all empty."""
        volumes = sum(self._evaluation.get_values(model, label, name) for model in models for name in VOLUME_COLUMNS)
        ranked = sorted(np.flatnonzero(volumes).tolist(), key=self._get_dice(models, label).mean(axis=0).__getitem__)
        return {"Worst": ranked[0], "Median": ranked[len(ranked) // 2], "Best": ranked[-1]} if ranked else {}

    def _get_dice(self, models: list[str], label: str) -> np.ndarray:
        return np.array([self._evaluation.get_values(model, label, "dice") for model in models])

    def _make_example(self, rank: str, index: int, image: Image.Image) -> ExampleCase:
        return ExampleCase(rank, self._evaluation.cases[index].name, image, self._load_background(index)[1])

    def _draw_prediction(self, index: int, model: str, label: str) -> Image.Image:
        """Draw the reference and the prediction of `model` for case `index`, captioned with Dice and volumes."""
        model_index = self._models.index(model)
        masks = self._evaluation.display_slices[index][label].unpack_masks()[[0, 1 + model_index]]
        values = self._evaluation.scores[model][label][index].values
        true_ml, predicted_ml = (format_number(values[column], 2) for column in VOLUME_COLUMNS)
        subtitle = f"Dice {format_number(values['dice'], 3)}, {predicted_ml} mL (reference {true_ml})"
        is_leaked = self._evaluation.cases[index].name in self._evaluation.models[model_index].leaked_cases
        layers = list(zip(masks, OUTLINE_COLOURS.values(), strict=True))
        return self._draw_tile(index, label, layers, f"Seen in training: {model}" if is_leaked else model, subtitle)

    def _draw_tile(self, index: int, label: str, layers: list[MaskLayer], title: str, subtitle: str) -> Image.Image:
        """Draw the outlines of `layers` over the displayed slice of case `index`, cropped to the head."""
        scan = self._load_background(index)[0][label]
        box = find_head_box(scan, self._evaluation.display_slices[index][label].unpack_masks().max(axis=0))
        cropped = [(mask[box], colour) for mask, colour in layers]
        image = draw_overlay(scan.voxels[box], cropped, scan.spacing, index=0, size=GALLERY_TILE_SIZE, nested=True)
        return add_caption(add_caption(image, subtitle), title)

    def _load_background(self, index: int) -> tuple[dict[str, Volume], str]:
        """Return the scan slice of case `index` for each label, and the reason if the scan is unavailable."""
        if index not in self._backgrounds:
            slices = self._evaluation.display_slices[index]
            scan, note = _read_background_scan(self._evaluation.cases[index], next(iter(slices.values())).grid)
            planes = {label: Volume(scan.voxels[:, :, [item.index]], scan.affine) for label, item in slices.items()}
            self._backgrounds[index] = planes, note
        return self._backgrounds[index]


def draw_worst_median_best(evaluation: Evaluation) -> Image.Image:
    """Draw the worst, median and best case of the first model and label in one row."""
    examples = Gallery(evaluation).draw_examples(evaluation.models[0].name, next(iter(evaluation.regions)))
    return tile_images([[example.image for example in examples]])


def _read_background_scan(case: Case, grid: Volume) -> tuple[Volume, str]:
    """Return the first channel in RAS order, cropped to `grid`. If that fails, return a blank volume and the reason."""
    if not case.scans:
        return reorient_to_ras(grid), "No scan found; pass the scans' directory as --images."
    try:
        scan = case.read_first_scan()
        covered = reorient_to_ras(match_mask(grid, scan, crop=False)).voxels
    except ImageError as error:
        return reorient_to_ras(grid), f"The scan is not shown: {error}"
    scan = reorient_to_ras(scan)
    return Volume(scan.voxels[compute_bounding_box(covered)], scan.affine), ""
