"""An evaluation's example images, and its HTML report as written through the Python API."""

from xml.etree import ElementTree

import numpy as np
import pytest

from nnunetv2_transrender.evaluation.gallery import GALLERY_TILE_SIZE, OUTLINE_COLOURS, Gallery
from nnunetv2_transrender.evaluation.outputs import write_outputs
from nnunetv2_transrender.evaluation.scoring import evaluate
from nnunetv2_transrender.evaluation.statistics import Estimate
from nnunetv2_transrender.evaluation.summary import summarise
from tests.support.browser import ParsedPage, count_hue_pixels, open_in_chromium
from tests.support.masks import CUBE, EMPTY, SHIFTED_CUBE, fill_boxes, save_masks


def evaluate_models(root, references, **models):
    directories = {name: save_masks(root / str(number), masks) for number, (name, masks) in enumerate(models.items())}
    return evaluate(save_masks(root / "labelsTr", references), directories)


def list_outlines(image):
    return [name for name, colour in OUTLINE_COLOURS.items() if count_hue_pixels(image, colour)]


def test_examples_are_ranked_by_dice_and_outlines_do_not_cover_the_lesion(tmp_path):
    references = {"healthy": EMPTY, "false": EMPTY, "missed": CUBE, "shifted": CUBE, "exact": CUBE}
    predictions = {"healthy": EMPTY, "false": CUBE, "missed": CUBE * (np.arange(12) == 5), "shifted": SHIFTED_CUBE}
    save_masks(tmp_path / "imagesTr", {"exact_0000": CUBE})
    examples = Gallery(evaluate_models(tmp_path, references, model=predictions | {"exact": CUBE})).draw_examples(
        "model", "1"
    )
    assert [example.case for example in examples] == ["false", "shifted", "exact"]
    assert [list_outlines(example.image) for example in examples] == [
        ["prediction"],
        list(OUTLINE_COLOURS),
        list(OUTLINE_COLOURS),
    ]
    bright = np.asarray(examples[2].image)[-GALLERY_TILE_SIZE:].min(axis=-1) > 127
    assert bright.sum() == pytest.approx(
        4 * 8 * (GALLERY_TILE_SIZE / 22) ** 2, rel=0.1
    )  # 4 by 8 mm, in a frame of 22 mm


def test_side_by_side_tiles_share_one_slice(tmp_path):
    elsewhere = fill_boxes(np.s_[10:14, 2:8, 9])
    evaluation = evaluate_models(tmp_path, {"a": CUBE}, good={"a": CUBE}, bad={"a": elsewhere})
    tiles = np.array_split(np.asarray(Gallery(evaluation).draw_side_by_side("1")[0].image), 3, axis=1)
    assert list(map(list_outlines, tiles)) == [["reference"], ["reference", "prediction"], ["reference"]]


@pytest.mark.slow
def test_report_orders_warnings_results_and_notes(tmp_path):
    evaluation = evaluate_models(tmp_path, {"a": CUBE}, model={"a": CUBE, "spare": CUBE})
    page = ParsedPage(write_outputs(evaluation, summarise(evaluation), tmp_path / "out").read_text("utf-8"))
    assert page.texts.index("Mean of 1 case") < page.texts.index("Notes") < page.texts.index(evaluation.notes[0])
    assert ("ul", {"class": "warnings"}) not in page.elements

    evaluation.warnings.append("a fold is missing")
    page = ParsedPage(write_outputs(evaluation, summarise(evaluation), tmp_path / "out").read_text("utf-8"))
    assert page.texts.index("a fold is missing") < page.texts.index("Mean of 1 case")


def test_perfect_scores_have_no_zero_width_interval(tmp_path):
    masks = dict.fromkeys("abcd", CUBE)
    result = summarise(evaluate_models(tmp_path, masks, model=masks)).models["model"].labels["1"]
    (rate,) = (detection.rate for detection in result.detection_by_size.values() if detection.lesions)
    assert (rate.value, rate.low, rate.high) == pytest.approx((1, 0.025**0.25, 1))
    assert result.metrics["lesion_f1"].mean == result.dice.pooled == Estimate(1)


def test_mismatched_scan_is_omitted_with_a_note(tmp_path):
    save_masks(tmp_path / "imagesTr", {"a_0000": CUBE[1:]})
    evaluation = evaluate_models(tmp_path, {"a": CUBE}, model={"a": CUBE})
    assert "grids differ" in Gallery(evaluation).draw_examples("model", "1")[0].note


@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_single_empty_case_renders_with_extra_columns(tmp_path):
    evaluation = evaluate_models(tmp_path, {"a": EMPTY}, model={"a": EMPTY})
    page = write_outputs(evaluation, summarise(evaluation), tmp_path / "out", {"Parameters": {"model": "32.2 M"}})
    assert {"Parameters", "32.2 M", "n/a"} <= set(ParsedPage(page.read_text("utf-8")).texts)


@pytest.mark.slow
def test_long_or_special_names_neither_clip_tables_nor_collide_in_file_names(tmp_path):
    names = "nnUNetTrainerTransRender_5epochs__nnUNetPlans__2p5d", "../$\\x$ <k>", "X k"
    evaluation = evaluate_models(tmp_path, {"a": CUBE}, **{name: {"a": SHIFTED_CUBE} for name in names})
    extra = {f"Difference {number}": dict.fromkeys(names, "+10.01 (-12.02 to +31.03)") for number in range(6)}
    page = write_outputs(evaluation, summarise(evaluation), tmp_path / "out", extra)
    assert open_in_chromium(page, tmp_path)[0].overflowing_table_count == 0
    charts = sorted(page.parent.glob("figures/*.svg"))
    assert len(charts) == 3 * 3 + 2
    assert names[1] in ElementTree.parse(page.parent / "figures/2-x-k_1_paired.svg").getroot().itertext()

    page.write_text(page.read_text("utf-8").replace("</style>", "td { white-space: nowrap }</style>"), "utf-8")
    assert open_in_chromium(page, tmp_path)[0].overflowing_table_count == 1
