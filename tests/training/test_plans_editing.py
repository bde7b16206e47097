"""Editing the plans' configurations, directly and through `transrender configure`."""

import json
from pathlib import Path

import pytest

from nnunetv2_transrender.data.planned_dataset import PlannedDataset
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.settings import Settings
from nnunetv2_transrender.study.presets import build_custom_preset
from nnunetv2_transrender.training.plans_editing import choose_context


def read_configurations(workspace):
    return json.loads(workspace.plans_file.read_text())["configurations"]


@pytest.mark.slow
def test_configure_command_adds_configuration_inheriting_from_2d(workspace, tmp_path):
    (tmp_path / "2024").touch()
    before = read_configurations(workspace)
    changes = ("k=2", "beta=.5", "--set", "learning_rate=1e-3", "pretrained=2024", "epochs=default")
    command = "transrender", "configure", "-d", 1, "--name", "mine", "--set", *changes
    output = workspace.run(*command, cwd=tmp_path, env={"PATH": str(tmp_path)})  # without nvidia-smi

    after = read_configurations(workspace)
    overrides = {"k": 2, "beta": 0.5, "learning_rate": 0.001, "pretrained": str(tmp_path / "2024")}
    inherited = {"encoder": "unet", "iterations_per_epoch": 2, "batch_size": 2}
    assert after.pop("mine") == {"inherits_from": "2d", "transrender": inherited | overrides}
    assert after == before
    assert "nnUNetv2_train 1 mine 0 -tr nnUNetTrainerTransRender -device cpu" in output


@pytest.mark.parametrize(("inherited", "expected"), [("swin.safetensors", None), ("none", "none")])
@pytest.mark.slow
def test_fast_configuration_uses_light_backbone_without_swin_weights(workspace, inherited, expected):
    workspace.configure(pretrained=inherited)
    fast = workspace.configure("fast")
    assert (fast.encoder, fast.pretrained, fast.batch_size) == ("timm:convnext_atto.d2_in1k", expected, 2)
    assert (fast.decoder, fast.context) == ("residual", 1)
    workspace.configure("fast", encoder="timm:resnet18")
    assert workspace.configure("fast", epochs=3).encoder == "timm:resnet18"


def test_fast_configuration_takes_the_decoder_of_its_parent(workspace):
    assert workspace.configure("fast", start_from="acute-dwi").decoder == "render"


def test_configuration_named_after_a_network_is_that_network(workspace):
    assert workspace.configure("xnet").network == workspace.configure("X-Net").network == "xnet"
    assert (workspace.configure("dunet").network, workspace.configure("dunet").context) == ("dunet", 2)
    transunet = workspace.configure("transunet")
    assert (transunet.encoder, transunet.decoder) == ("transunet", "conv")
    assert workspace.configure("sannet", network="xnet").network == "xnet"

    dataset = PlannedDataset(workspace.plans_file)
    assert build_custom_preset(dataset, ["xnet", "2d"]).variants[1].defaults["network"] == "xnet"
    workspace.configure("xnet", network=None)
    with pytest.raises(TransRenderError, match="--name xnet --set network=xnet"):
        build_custom_preset(dataset, ["xnet"])


@pytest.mark.slow
def test_configure_command_reports_unknown_dataset_without_traceback(workspace):
    output = workspace.run("transrender", "configure", "-d", 77, succeeds=False)
    assert "Could not find a dataset with the ID 77" in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("2d", {"epoch": 3}, "no setting 'epoch'. Did you mean epochs?"),
        ("2d", {"epoch": None}, "no setting 'epoch'"),
        ("2d", {"epochs": 2.5}, "epochs must be a valid integer, not 2.5"),
        ("2d", {"epochs": True}, "not True"),
        ("2d", {"beta": "0,7"}, "beta must be a valid number, not '0,7'"),
        ("2d", {"k": float("inf")}, "not inf"),
        ("2d", {"encoder": "swin"}, "be transrender, unet, attention_unet, transunet or timm:NAME, not 'swin'"),
        ("2d", {"network": "x-net"}, "or your own as MODULE:NAME, not 'x-net'. Did you mean xnet?"),
        ("2d", {"network": "absent_module:Net"}, "No module named 'absent_module'.*PYTHONPATH"),
        ("2d", {"network": "nets/mine.py:Net"}, "a module's name and no path"),
        (
            "2d",
            {"network": "tests.support.workspace:run"},
            "no torch.nn.Module class, or function defined in it, named run",
        ),
        ("slabs", {"network": "dunet", "context": 1}, "dunet needs context=2, not 1"),
        ("2d", {"context": 1}, "context=1 is invalid for configuration '2d'"),
        ("3d_fullres", {"k": 2}, "3D configuration"),
        ("a__b", {}, "cannot name a configuration"),
        ("../up", {}, "cannot name a configuration"),
    ],
)
@pytest.mark.slow
def test_invalid_setting_is_rejected_and_plans_are_preserved(workspace, name, changes, message):
    before = workspace.plans_file.read_bytes()
    with pytest.raises(TransRenderError, match=message):
        workspace.configure(name, **changes)
    assert workspace.plans_file.read_bytes() == before


@pytest.mark.slow
def test_2p5d_patch_depth_follows_context_and_reuses_2d_data(workspace):
    plane = read_configurations(workspace)["2d"]["patch_size"]
    assert workspace.configure("2p5d").context == 1
    assert read_configurations(workspace)["2p5d"]["patch_size"] == [16, *plane]
    assert "data_identifier" not in read_configurations(workspace)["2p5d"]
    workspace.configure("2p5d", context=4)
    assert read_configurations(workspace)["2p5d"]["patch_size"] == [32, *plane]


@pytest.mark.parametrize(("spacing", "context"), [(0.5, 2), (1, 2), (2, 2), (3, 1), (6, 1), (20, 1)])
def test_default_context_follows_slice_spacing(spacing, context):
    assert choose_context(spacing) == context


def test_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text(encoding="utf-8")
    assert [name for name in Settings.model_fields if f"| `{name}` |" not in manual] == []
