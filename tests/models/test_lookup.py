"""Opening a model from a Windows zip, and from the Hub's cache."""

import zipfile
from pathlib import Path

import huggingface_hub
import pytest

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.folders import download_from_hub
from nnunetv2_transrender.models.checkpoint import FINAL
from nnunetv2_transrender.models.trained_model import TrainedModel


def test_zip_with_backslashes_is_opened(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        for name in ("", "dataset.json", f"fold_0\\{FINAL}"):
            archive.writestr(f"Dataset001_A\\model\\{name}", "{}" if name else "")
    with TrainedModel.open(tmp_path / "model.zip") as model:
        assert (model.directory.name, list(model.folds), model.dataset_json) == ("model", ["0"], {})


def test_cached_model_is_used_when_the_proxy_refuses(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--lab--stroke", "0" * 40
    for file in (reference := repository / "refs/main", cached := repository / "snapshots" / commit / "model.zip"):
        file.parent.mkdir(parents=True)
        file.touch()
    reference.write_text(commit)
    download = huggingface_hub.snapshot_download

    def refuse_requests(*arguments, local_files_only=False, **options):
        if not local_files_only:
            raise Exception("403 Forbidden")  # like httpx's ProxyError, no OSError
        return download(*arguments, local_files_only=True, cache_dir=tmp_path, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse_requests)
    assert download_from_hub(Path("hf://lab/stroke")) == cached
    with pytest.raises(TransRenderError, match=r"^hf://lab/other could not be fetched: 403 Forbidden$"):
        download_from_hub(Path("hf://lab/other"))
