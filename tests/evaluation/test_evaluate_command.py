"""End-to-end tests of `transrender evaluate`."""

import json
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

from nnunetv2_transrender.cli.main import main
from nnunetv2_transrender.evaluation.gallery import OUTLINE_COLOURS
from tests.support.browser import count_hue_pixels, open_in_chromium
from tests.support.commands import run
from tests.support.masks import (
    CUBE,
    EMPTY,
    SHAPE,
    SHIFTED_CUBE,
    fill_boxes,
    read_csv_rows,
    save_dataset_labels,
    save_masks,
    save_validation_fold,
)

pytestmark = pytest.mark.slow

MARKUP = "=1+1 <img src=x onerror=alert(1)> $x$ {{7}}"
DIAGONAL_MM = 76  # of 24 × 40 × 60 mm
SINGLE_VOXEL = fill_boxes(np.s_[20, 10, 10])
REFERENCES = {MARKUP: CUBE, "healthy": EMPTY, "missed": SINGLE_VOXEL, "perfect": CUBE}
PREDICTIONS = {MARKUP: SHIFTED_CUBE, "healthy": EMPTY, "missed": EMPTY, "perfect": CUBE}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("evaluate")
    save_masks(root / "dataset/labelsTr", REFERENCES)
    scan = np.random.default_rng(0).uniform(size=SHAPE)
    save_masks(root / "dataset/imagesTr", {f"{name}_0000": scan for name in REFERENCES})
    save_dataset_labels(root / "dataset", {"lesion": 1})
    (root / "dataset/cases.csv").write_text(
        f"case,site,Sex\n'{MARKUP},A,F\nhealthy,<b>B,F\nmissed,<b>B,F\nperfect,A,\n"
    )
    save_validation_fold(root / "unet", 0, PREDICTIONS)
    save_masks(root / "oracle", REFERENCES)
    return root


@pytest.fixture(scope="module")
def stdout(root):
    return run("transrender", "evaluate", "dataset/labelsTr", "unet", "oracle", "-o", "out", "--by", "sex", cwd=root)


@pytest.fixture(scope="module")
def summary(root, stdout):
    return json.loads((root / "out/summary.json").read_text(), parse_constant=pytest.fail)


def test_printed_table_scores_a_miss_as_the_image_diagonal(stdout):
    hd95 = f"{(1 + DIAGONAL_MM) / 4:.2f}"
    assert ["unet", "lesion", "0.688", "0.750", "0.00", "0.25", hd95] in map(str.split, stdout.splitlines())
    assert "Paired difference from unet" in stdout


def test_cases_csv_has_a_row_per_model_and_case(root, stdout):
    rows = read_csv_rows(root / "out/cases.csv")
    columns = "case", "model", "fold", "dice", "lesion_f1", "volume_difference_ml", "lesion_count_difference", "hd95_mm"
    assert len(rows) == 8
    assert [[row[column] for column in columns] for row in rows[:3]] == [
        [f"'{MARKUP}", "unet", "0", "0.75", "1.0", "0.0", "0", "1.0"],
        ["healthy", "unet", "0", "1.0", "1.0", "0.0", "0", "0.0"],
        ["missed", "unet", "0", "0.0", "0.0", "0.01", "1", "76.0"],
    ]


def test_summary_has_per_case_pooled_and_per_slice_dice(summary):
    dice = summary["models"]["unet"]["labels"]["lesion"]["dice"]
    expected = {"per_case": 2.75 / 4, "pooled": 2 * (48 + 64) / (4 * 64 + 1), "per_non_empty_slice": (3 + 4) / 9}
    assert {name: estimate["value"] for name, estimate in dice.items()} == pytest.approx(expected)
    assert all(estimate["low"] < estimate["value"] < estimate["high"] for estimate in dice.values())


def test_summary_has_medians_size_classes_and_sites(summary):
    result = summary["models"]["unet"]["labels"]["lesion"]
    assert result["metrics"]["dice"]["median"] == 0.875
    assert (result["metrics"]["recall"]["defined"], result["metrics"]["recall"]["undefined"]) == (3, 1)
    assert [size["rate"]["value"] for size in result["detection_by_size"].values()] == [0, 1, None, None]
    assert {site: scores["dice"]["mean"]["value"] for site, scores in result["sites"].items()} == {
        "A": 0.875,
        "<b>B": 0.5,
    }


def test_summary_compares_later_models_with_the_first(summary):
    pairs = {pair["metric"]: pair for pair in summary["comparisons"]}
    assert (pairs["dice"]["model"], pairs["dice"]["baseline"]) == ("oracle", "unet")
    assert (pairs["dice"]["difference"]["value"], pairs["dice"]["p_value"]) == (1.25 / 4, 0.5)
    assert [pairs["hd95_mm"][count] for count in ("pairs", "undefined", "better", "worse")] == [4, 0, 2, 0]


def test_report_is_self_contained_and_escapes_names(root, stdout, tmp_path):
    page, screenshot = open_in_chromium(root / "out/report.html", tmp_path)
    assert {MARKUP, "<b>B", "Worst:", "Median:", "Best:"} <= set(page.texts)
    assert len(page.sources) == len(list((root / "out/figures").iterdir())) == 2 * (3 + 3) + 4 + 1
    assert all(source.startswith("data:image/") for source in page.sources)
    assert min(count_hue_pixels(screenshot, colour) for colour in OUTLINE_COLOURS.values()) > 500
    assert page.overflowing_table_count == 0


def test_paper_table_has_dispersion_icc_p_values_and_subgroups(root, stdout):
    rows = {(row["group"], row["metric"], row["model"]): row for row in read_csv_rows(root / "out/paper_table.csv")}
    dice = [0.75, 1, 0, 1]
    expected = {"estimate": np.mean(dice), "sd": np.std(dice, ddof=1), "q1": 0.5625, "median": 0.875, "q3": 1}
    assert {name: float(rows["", "dice", "unet"][name]) for name in expected} == pytest.approx(expected)
    assert [rows["", "dice", "oracle"][name] for name in ("difference", "p_holm")] == ["0.3125", "0.5"]
    assert float(rows["", "volume_icc", "unet"]["estimate"]) < float(rows["", "volume_icc", "oracle"]["estimate"]) == 1
    assert [(rows[sex, "dice", "unet"]["cases"], rows[sex, "dice", "unet"]["median"]) for sex in ("F", "(no sex)")] == [
        ("3", "0.75"),
        ("1", "1.0"),
    ]
    assert "| Dice | unet | 0.688 ± 0.473 | 0.875 (0.562 to 1.000) |" in (root / "out/paper_table.md").read_text(
        "utf-8"
    )
    assert r"Dice & unet & 0.688 $\pm$ 0.473 &" in (root / "out/paper_table.tex").read_text("utf-8")
    assert "Mean by sex" in stdout


def test_previous_evaluation_is_replaced_under_another_protocol(root, tmp_path):
    run("transrender", "evaluate", "oracle", "unet", "-o", tmp_path, cwd=root)
    output = run("transrender", "evaluate", "oracle", "unet", "-o", tmp_path, "--protocol", "atlas22", cwd=root)
    assert "Volume difference (voxels)" in output
    assert json.loads((tmp_path / "summary.json").read_text())["rules"]["protocol"]["connectivity"] == 6


@pytest.mark.parametrize("file", ["dataset/cases.csv", "unet/fold_0/validation/summary.json"])
def test_input_files_are_never_overwritten(root, file):
    path = root / file
    before = path.read_bytes()
    output = run("transrender", "evaluate", "dataset/labelsTr", "unet", "-o", path.parent, cwd=root, succeeds=False)
    assert f"{path} was not written by an earlier evaluation" in output
    assert path.read_bytes() == before


def test_missing_or_truncated_prediction_is_reported_without_output(root, tmp_path):
    directory = save_masks(tmp_path / "model", PREDICTIONS)
    command = "transrender", "evaluate", root / "dataset/labelsTr", directory, "-o", tmp_path / "out"
    file = directory / "perfect.nii.gz"
    file.write_bytes(file.read_bytes()[:-20])
    assert run(*command, succeeds=False).startswith("transrender: error: case perfect:")
    file.unlink()
    assert run(*command, succeeds=False) == f"transrender: error: {directory} has no prediction for case perfect\n"
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("failure", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_out_of_memory_error_suggests_one_worker(root, tmp_path, monkeypatch, failure):
    monkeypatch.setattr("nnunetv2_transrender.evaluation.scoring.score_masks", Mock(side_effect=failure))
    monkeypatch.setattr(
        sys, "argv", ["transrender", "evaluate", *map(str, (root / "oracle", root / "unet", "-o", tmp_path))]
    )
    with pytest.raises(SystemExit, match=r"out of memory.*--workers 1"):
        main()


def test_evaluation_and_reports_do_not_import_torch():
    modules = "nnunetv2_transrender.evaluation.outputs, nnunetv2_transrender.lesions.report"
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
