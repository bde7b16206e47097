"""The Python API of `evaluate`, and the slices that its figures show."""

import numpy as np
import pytest

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.evaluation.outputs import write_outputs
from nnunetv2_transrender.evaluation.scoring import evaluate
from nnunetv2_transrender.evaluation.summary import summarise
from tests.support.masks import CUBE, EMPTY, fill_boxes, save_masks


def test_figures_show_the_reference_lesion_or_else_the_false_positive(tmp_path):
    references = save_masks(tmp_path / "references", {"a": fill_boxes(np.s_[2, 2, 1]), "b": EMPTY})
    masks = save_masks(tmp_path / "masks", dict.fromkeys("ab", fill_boxes(np.s_[:, :, 9])))
    assert [slices["1"].index for slices in evaluate(references, {"m": masks}).display_slices] == [1, 9]


@pytest.mark.slow
def test_paths_may_be_strings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("r1", "r2", "scans"):
        save_masks(tmp_path / name, {"a": CUBE})
    evaluation = evaluate("r1", {"b": "r2"}, images="scans")
    assert evaluation.get_values("b", "1", "dice").tolist() == [1]
    assert write_outputs(evaluation, summarise(evaluation), "out").is_file()
    with pytest.raises(TransRenderError, match=r"model.zip does not exist"):
        evaluate("r1", {"b": "r2"}, model_paths=["model.zip"])
