"""The HTML page of one case."""

from datetime import date
from importlib.metadata import version

import numpy as np
import pytest

from nnunetv2_transrender.data.labels import Labels
from nnunetv2_transrender.imaging.overlay import LESION_COLOUR
from nnunetv2_transrender.imaging.volume import Volume
from nnunetv2_transrender.lesions.report import LesionReport
from nnunetv2_transrender.models.trained_model import SIMULATION_ONLY, ModelIdentity
from nnunetv2_transrender.outputs.mask_directory import MaskProvenance
from nnunetv2_transrender.reports.numbers import format_volume
from tests.support.analytic_head import make_analytic_head
from tests.support.browser import count_hue_pixels, open_in_chromium

INTERACTION_SCRIPT = """
logValue($(".controls").getBoundingClientRect().bottom < innerHeight && document.body.scrollWidth <= innerWidth);
const logState = () =>
    logValue([$("output").textContent, $("path").getAttribute("d"), $("image").getAttribute("href")]);
logState();
$("#slice").value = 0; $("#slice").dispatchEvent(new Event("input")); logState();
for (let step = 0; step < 18; step++) $(".panels").dispatchEvent(new WheelEvent("wheel", { deltaY: -100 }));
logState();
for (const _ of "ab") { $("#outlines").click(); logValue(getComputedStyle($(".outline")).display); }
for (const other of $$(".legend, .strip, .warnings")) other.style.visibility = "hidden";
logValue($(".panels svg").getBoundingClientRect());
"""


@pytest.mark.slow
def test_case_page_shows_results_above_the_fold_and_viewer_scrolls_and_toggles_outlines(tmp_path):
    scan = make_analytic_head("dwi", (3, 3, 4))
    mask = np.zeros_like(scan.voxels, np.uint8)
    mask[14:20, 36:42, 18] = 1
    provenance = MaskProvenance(
        model=ModelIdentity(id="m", name="Stroke/2d", folds=("0",), simulation_only=True), flags=("skull: it shows",)
    )
    with LesionReport.open(tmp_path / "out", Labels()) as report:
        channels = {"dwi": Volume(np.where(mask, 5000, scan.voxels), scan.affine)}
        report.add_case("anna", Volume(mask, scan.affine), channels, provenance)
        file = report.write_files()
    page, screenshot = open_in_chromium(file, tmp_path, INTERACTION_SCRIPT, size=(500, 900))

    header_text = " ".join(page.texts[: page.texts.index("Outline")])
    today, package_version = str(date.today()), version("nnunetv2-transrender")
    for expected in ("1.3 mL", "Left", "Skull: it shows.", "Stroke/2d", today, package_version):
        assert expected in header_text
    assert SIMULATION_ONLY in header_text and "never seen a real patient" in header_text
    fits_viewport, initial, lowest, scrolled, hidden, shown, panel = page.logged_values
    assert fits_viewport and (hidden, shown) == ("none", "inline")
    assert initial == scrolled and initial[0].startswith(f"Axial slice 19 of {mask.shape[2]}")
    assert lowest[0].startswith("Axial slice 1 of") and lowest[1] == "" and lowest[2] != initial[2]

    # The white lesion is on the image's right, and the outline surrounds it.
    pixels = np.asarray(screenshot.crop([round(panel[edge]) for edge in ("left", "top", "right", "bottom")]))
    rows, columns = np.nonzero(np.ptp(pixels, axis=-1) > 100)
    inside = pixels[rows.min() + 3 : rows.max() - 2, columns.min() + 3 : columns.max() - 2]
    assert columns.min() > pixels.shape[1] / 2 and count_hue_pixels(pixels, LESION_COLOUR) > 100
    assert count_hue_pixels(inside, LESION_COLOUR) == 0 and inside.mean() > 230


@pytest.mark.parametrize(
    ("ml", "voxel_ml", "expected"),
    [
        (114.237, 0.001, "114"),
        (18.654, 0.001, "18.7"),
        (9.996, 0.001, "10.0"),
        (0.222, 0.001, "0.222"),
        (0.2224, 0.0072, "0.22"),
        (0.0072, 0.0072, "0.007"),
        (1.296, 0.036, "1.3"),
        (0, 0.001, "0"),
    ],
)
def test_volume_is_rounded_to_voxel_precision(ml, voxel_ml, expected):
    assert format_volume(ml, voxel_ml) == expected
