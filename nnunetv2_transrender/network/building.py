"""Building a randomly initialised network from its settings. Nothing is downloaded."""

import difflib
import importlib
import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import timm
from torch import nn

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.network.ablation import (
    AttentionUNetEncoder,
    ConvolutionalDecoder,
    TransUNetEncoder,
    UNetEncoder,
)
from nnunetv2_transrender.network.baselines import clcinet, dunet, sannet, sthardnet, transfuse, xnet
from nnunetv2_transrender.network.contract import Adapter, Network, get_padded_size
from nnunetv2_transrender.network.encoder import Encoder
from nnunetv2_transrender.network.outputs import OutputSpace
from nnunetv2_transrender.network.render import RenderDecoder
from nnunetv2_transrender.network.transrender import TimmEncoder, TransRender, TransRenderEncoder
from nnunetv2_transrender.settings import (
    MODULES_VARIABLE,
    REGIONS_KEY,
    RESIDUAL_DECODER,
    SITES_KEY,
    TRANSRENDER,
    Settings,
    get_settings,
)

if TYPE_CHECKING:
    from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

Choice = TypeVar("Choice")

TIMM_PREFIX = "timm:"

_NETWORKS: dict[str, Callable[..., nn.Module]] = {
    TRANSRENDER: TransRender,
    "clcinet": clcinet.CLCINet,
    "dunet": dunet.DUNet,
    "sannet": sannet.SANNet,
    "sthardnet": sthardnet.STHarDNet,
    "transfuse": transfuse.TransFuse,
    "xnet": xnet.XNet,
}
_ENCODERS: dict[str, type[Encoder]] = {
    TRANSRENDER: TransRenderEncoder,
    "unet": UNetEncoder,
    "attention_unet": AttentionUNetEncoder,
    "transunet": TransUNetEncoder,
}
_DECODERS: dict[str, type[RenderDecoder | ConvolutionalDecoder]] = {
    "render": RenderDecoder,
    RESIDUAL_DECODER: RenderDecoder,
    "conv": ConvolutionalDecoder,
}


def build_network(configuration: "ConfigurationManager", image_channels: int, output_channels: int) -> Network:
    """Build the network of a plans `configuration`.

    This imports a custom network's module, so a stored model's settings must first pass `require_trusted_module`.
    """
    settings, slice_size, outputs = _read_configuration(configuration, output_channels)
    return assemble_network(
        settings, image_channels, slice_size, outputs, configuration.configuration.get(SITES_KEY, 0)
    )


def adapt_module(module: nn.Module, configuration: "ConfigurationManager", output_channels: int) -> Network:
    """Wrap a `module` from a custom trainer in an `Adapter`, unless it is a `Network` already."""
    if isinstance(module, Network):
        return module
    settings, slice_size, outputs = _read_configuration(configuration, output_channels)
    return Adapter(module, f"{type(module).__module__}:{type(module).__name__}", slice_size, outputs, settings.context)


def assemble_network(
    settings: Settings, image_channels: int, slice_size: tuple[int, int], outputs: OutputSpace, sites: int = 0
) -> Network:
    """Build the network that `settings` describe, for (height, width) `slice_size` and `sites` acquisition sites.

    Raises `TransRenderError` if the settings are invalid or a custom factory returns no `nn.Module`.
    """
    validate_network_settings(settings)
    channels, factory = image_channels * settings.depth, find_network(settings.network)
    if factory is TransRender:
        encoder = _find_encoder(settings.encoder)(channels, slice_size)
        decoder = _look_up_choice("decoder", settings.decoder, _DECODERS)(encoder, outputs, settings)
        return TransRender(encoder, decoder, slice_size, outputs, settings.context)

    def build_module(size: tuple[int, int]) -> nn.Module:
        optional_arguments = {"slice_size": size, "sites": sites}
        return factory(
            channels,
            outputs.channels,
            **{key: optional_arguments[key] for key in optional_arguments if accepts_argument(factory, key)},
        )

    module = build_module(initial_size := get_padded_size(factory, slice_size))
    if accepts_argument(factory, "slice_size") and (size := get_padded_size(module, slice_size)) != initial_size:
        module = build_module(size)  # size_multiple is an instance attribute
    if not isinstance(module, nn.Module):
        raise TransRenderError(f"{settings.network} must return a torch.nn.Module, not {type(module).__name__}.")
    return Adapter(module, settings.network, slice_size, outputs, settings.context)


def find_network(name: str) -> Callable[..., nn.Module]:
    """Return the class or function for a built-in network `name`, or import it if `name` is MODULE:NAME.

    Raises `TransRenderError` if there is no such network.
    """
    module_name, separator, attribute = name.partition(":")
    if not separator:
        return _look_up_choice("network", name, _NETWORKS, "your own as MODULE:NAME")
    if not all(part.isidentifier() for part in (*module_name.split("."), attribute)):
        raise TransRenderError(f"{name!r} is not of the form my_module:MyNetwork, with a module's name and no path.")
    try:
        factory = getattr(importlib.import_module(module_name), attribute, None)
    except ModuleNotFoundError as error:
        raise TransRenderError(
            f"The network {name} cannot be imported ({error}). Install that module, or add its directory to PYTHONPATH."
        ) from None
    # A module's namespace includes its imports, which a model file must not be able to call.
    is_local_function = inspect.isfunction(factory) and factory.__module__ == module_name
    if factory is None or not (is_local_function or (inspect.isclass(factory) and issubclass(factory, nn.Module))):
        raise TransRenderError(
            f"{module_name} has no torch.nn.Module class, or function defined in it, named {attribute}."
        )
    return factory


def require_trusted_module(settings: Settings) -> None:
    """Raise `TransRenderError` if `settings` name a custom module that TRANSRENDER_NETWORK_MODULES does not list.

    Call this on settings from a model's files, which must never choose the code that runs.
    """
    module = settings.external_module
    if module is not None and module not in os.environ.get(MODULES_VARIABLE, "").replace(",", " ").split():
        raise TransRenderError(
            f"This model's network is {settings.network!r}, and building it would run the code of that module. "
            f"If you trust it, set the environment variable {MODULES_VARIABLE}={module} and try again."
        )


def validate_network_settings(settings: Settings) -> None:
    """Raise `TransRenderError` if `settings` describe no valid network, without building it."""
    if (context := get_required_context(settings.network)) not in (None, settings.context):
        raise TransRenderError(f"{settings.network} needs context={context}, not {settings.context}.")
    _look_up_choice("decoder", settings.decoder, _DECODERS)
    _find_encoder(settings.encoder)


def get_named_architecture(name: str) -> dict[str, str]:
    """Return the settings of the built-in network `name`, ignoring case and punctuation, or {} if there is none."""

    def normalize_name(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower()))

    architectures = {key: {"encoder": key, "network": TRANSRENDER, "decoder": "conv"} for key in _ENCODERS}
    architectures |= {key: {"network": key} for key in _NETWORKS}
    return next((value for key, value in architectures.items() if normalize_name(key) == normalize_name(name)), {})


def get_required_context(network: str) -> int | None:
    """Return the `context` that the named `network` requires, or None if it accepts any."""
    return getattr(find_network(network), "needs_context", None)


def accepts_argument(factory: Callable[..., nn.Module], argument: str) -> bool:
    """Return whether `factory` has a parameter named `argument`."""
    return argument in inspect.signature(factory).parameters


def get_default_encoder_weights(settings: Settings) -> str | None:
    """Return the name of the encoder's pretrained weights, or None if only building the network would tell."""
    encoder = _ENCODERS.get(settings.encoder) if settings.network == TRANSRENDER else None
    return encoder.default_weights if encoder else None


def _read_configuration(
    configuration: "ConfigurationManager", channels: int
) -> tuple[Settings, tuple[int, int], OutputSpace]:
    """Return the settings, slice size and output space of a plans `configuration`."""
    entry, (height, width) = configuration.configuration, configuration.patch_size[-2:]
    return get_settings(entry), (height, width), OutputSpace(channels, entry.get(REGIONS_KEY, False))


def _find_encoder(name: str) -> Callable[[int, tuple[int, int]], Encoder]:
    """Return the constructor of the encoder `name`, which takes the input channel count and the slice size."""
    if name.startswith(TIMM_PREFIX):
        architecture = name.removeprefix(TIMM_PREFIX)
        # A name outside timm's registry could make timm download a model configuration.
        if not timm.is_model(architecture) or ":" in architecture:
            raise TransRenderError(f"timm has no model {architecture!r}. `timm.list_models()` gives their names.")
        return partial(TimmEncoder, architecture)
    return _look_up_choice("encoder", name, _ENCODERS, f"{TIMM_PREFIX}NAME")


def _look_up_choice(setting: str, name: str, choices_by_name: Mapping[str, Choice], *other_forms: str) -> Choice:
    """Return `choices_by_name[name]`, or raise a `TransRenderError` that lists the valid values of `setting`."""
    if name not in choices_by_name:
        hint = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, choices_by_name, n=1))
        *choices, last = (*choices_by_name, *other_forms)
        raise TransRenderError(f"The setting {setting} must be {', '.join(choices)} or {last}, not {name!r}.{hint}")
    return choices_by_name[name]
