import pytest
import timm
import torch
from safetensors.torch import save_file

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.network.building import assemble_network
from nnunetv2_transrender.network.outputs import OutputSpace
from nnunetv2_transrender.network.transrender import unfold_context_slices
from nnunetv2_transrender.settings import Settings

pytestmark = pytest.mark.usefixtures("seeded")
BINARY = OutputSpace(2, regions=False)


@pytest.fixture(scope="module")
def network():
    return assemble_network(Settings(), 3, (56, 40), BINARY).eval().requires_grad_(False)


def test_parameter_count_does_not_exceed_the_papers(network):
    assert 27.5e6 < sum(parameter.numel() for parameter in network.parameters()) <= 32.2e6


@pytest.mark.parametrize("size", [(56, 40), (1, 1), (7, 3), (33, 97), (130, 18)])
def test_logits_match_any_slice_size(network, size):
    assert network(torch.randn(2, 3, *size)).logits.shape == (2, 2, *size)


@pytest.mark.parametrize(("channels", "size"), [(1, (5, 9)), (7, (208, 176))])
@pytest.mark.slow
def test_weight_shapes_depend_only_on_the_channel_count(network, channels, size):
    other = assemble_network(Settings(), channels, size, BINARY)
    assert other(torch.randn(2, channels, *size)).logits.shape == (2, 2, *size)
    shapes = [{key: value.shape for key, value in model.state_dict().items()} for model in (network, other)]
    assert len([key for key in shapes[0] if shapes[0][key] != shapes[1][key]]) == 2  # each branch's first layer


@pytest.mark.parametrize("decoder", ["render", "residual", "conv"])
def test_only_seg_layers_depend_on_the_labels(decoder):
    settings = Settings(encoder="unet", decoder=decoder)
    two, five = (
        assemble_network(settings, 1, (32, 32), outputs).state_dict() for outputs in (BINARY, OutputSpace(5, True))
    )
    differing = [key for key in two if two[key].shape != five[key].shape]
    assert differing
    assert all(".seg_layers." in key for key in differing)


def test_prediction_is_deterministic_and_independent_of_the_batch(network):
    slices = torch.randn(3, 3, 56, 40)
    logits = network(slices).logits
    torch.manual_seed(1)
    assert torch.equal(network(slices).logits, logits)
    torch.testing.assert_close(network(slices[1:2]).logits, logits[1:2], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("encoder", "first_layer"), [("transrender", "proj"), ("transunet", "backbone.stem.conv")])
@pytest.mark.slow
def test_local_timm_weights_file_is_adapted_to_one_channel(encoder, first_layer, tmp_path):
    transformer = assemble_network(Settings(encoder=encoder), 1, (56, 40), BINARY).encoder.transformer
    weights = timm.create_model(transformer.architecture).state_dict()
    save_file(weights, tmp_path / "weights.safetensors")
    transformer.load_pretrained(str(tmp_path / "weights.safetensors"))

    loaded, first = transformer.state_dict(), f"patch_embed.{first_layer}.weight"
    torch.testing.assert_close(loaded[first], weights[first].sum(dim=1, keepdim=True))
    assert all(torch.equal(loaded[key], weights[key]) for key in loaded if key != first and "bias_table" not in key)


def test_context_slices_are_ordered_and_zero_padded():
    volume = torch.tensor([[1.0, 2, 3], [10, 20, 30]]).view(2, 3, 1, 1)
    stacked = unfold_context_slices(volume, 1).flatten(1).tolist()
    assert stacked == [[0, 1, 2, 0, 10, 20], [1, 2, 3, 10, 20, 30], [2, 3, 0, 20, 30, 0]]


@pytest.mark.parametrize("backbone", ["convnext_atto", "resnet10t", "mobilenetv3_small_050", "swin_s3_tiny_224"])
def test_timm_backbone_feature_sizes_round_up(backbone):
    """The backbones respectively round down, round up, have a stride-2 map, and are fixed-size and channels-last."""
    encoder = assemble_network(Settings(encoder=f"timm:{backbone}"), 2, (37, 70), BINARY).encoder.eval()
    shapes = {stride: maps.shape[1:] for stride, maps in encoder(torch.randn(1, 2, 37, 70)).global_maps.items()}
    cells = {4: (10, 18), 8: (5, 9), 16: (3, 5), 32: (2, 3)}
    assert shapes == {stride: (encoder.global_channels[stride], *size) for stride, size in cells.items()}


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["swinv2_tiny_window8_256", "halonet26t"])
def test_timm_backbone_accepts_slices_that_its_windows_do_not_tile(backbone):
    network = assemble_network(Settings(encoder=f"timm:{backbone}"), 2, (40, 72), BINARY).eval()
    assert network(torch.randn(1, 2, 40, 72)).logits.shape == (1, 2, 40, 72)


def test_timm_backbone_loads_classifier_weights(tmp_path):
    network = assemble_network(Settings(encoder="timm:convnext_atto"), 1, (56, 40), BINARY)
    classifier = timm.create_model("convnext_atto")
    save_file(classifier.state_dict(), tmp_path / "weights.safetensors")
    network.load_pretrained(str(tmp_path / "weights.safetensors"))
    assert network.default_weights == "convnext_atto"
    torch.testing.assert_close(network.input_layers[0].weight, classifier.stem[0].weight.sum(dim=1, keepdim=True))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vit_tiny_patch16_224", r"needs maps at strides \(4, 8, 16, 32\), but vit_tiny_patch16_224 gives \(16,"),
        ("convnext_attto", "timm has no model 'convnext_attto'"),
        ("local-dir:model", "timm has no model"),
    ],
)
def test_unsuitable_timm_model_is_rejected(name, message):
    with pytest.raises(TransRenderError, match=message):
        assemble_network(Settings(encoder=f"timm:{name}"), 1, (56, 40), BINARY)
