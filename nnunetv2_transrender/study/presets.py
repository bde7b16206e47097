"""The models that each preset compares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.settings import (
    FAST_ENCODER,
    FAST_SETTINGS,
    SETTINGS_KEY,
    TRANSRENDER,
    Settings,
    get_setting_overrides,
)

if TYPE_CHECKING:
    from nnunetv2_transrender.data.planned_dataset import PlannedDataset

ENCODERS = {"unet": "U-Net", "attention_unet": "AG U-Net", "transunet": "TransUNet", "transrender": "TransRender"}
NETWORKS = {
    **{"clcinet": "CLCI-Net", "sannet": "SAN-Net", "dunet": "D-UNet"},
    **{"transfuse": "TransFuse", "xnet": "X-Net", "sthardnet": "STHarDNet"},
}
TRANSRENDER_SETTINGS = {"network": "transrender", "encoder": "transrender", "decoder": "render"}
PAPER_K, PAPER_BETA = 3, 0.7
PAPER_METRICS = ("dice", "hausdorff_px", "f2", "precision", "recall")
STROKE_METRICS = ("dice", "lesion_f1", "hd95_mm", "surface_dice")


@dataclass(frozen=True)
class Variant:
    """A row of a study's tables: a model's specification, independent of the dataset."""

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    reference: str | None = None  # the name of the variant against which paired differences are computed
    is_stock: bool = False  # nnU-Net's network and trainer
    base: str = "2d"  # the planned configuration whose preprocessed data it trains on
    uses_context: bool = False  # whether the input has the context slices of 2p5d
    defaults: Mapping[str, Any] = field(default_factory=dict)  # unlike `settings`, a study may override these
    trainer: str | None = None  # the name of a subclass of nnUNetTrainerTransRender


@dataclass(frozen=True)
class Preset:
    """The variants that a study compares, and the layout of their table."""

    title: str
    variants: Sequence[Variant]
    reference: str  # the name of the variants' common reference, or else a description of their references
    metrics: Sequence[str] = STROKE_METRICS

    @property
    def base_configurations(self) -> list[str]:
        """The names of the configurations whose preprocessed data the variants need."""
        return sorted({variant.base for variant in self.variants})

    def rename_variants(self, names: Sequence[str], start: int = 0) -> "Preset":
        """Give `names` to the variants from index `start` on. Raise `TransRenderError` unless each gets its own."""
        previous = [variant.name for variant in self.variants]
        current = [*previous[:start], *(" ".join(name.split()) for name in names)]
        if len(current) != len(previous):
            rows = previous[start:]
            raise TransRenderError(
                f"--names needs {len(rows)} names, not {len(names)}: one each for {'; '.join(rows)}."
            )
        if len(set(current) - {""}) < len(current):
            raise TransRenderError(f"--names must give each row a distinct, non-empty name, unlike {current}.")
        renamed = dict(zip(previous, current, strict=True))
        variants = [
            replace(variant, name=renamed[variant.name], reference=renamed.get(variant.reference or ""))
            for variant in self.variants
        ]
        return replace(self, variants=variants, reference=renamed.get(self.reference, self.reference))

    def select_reference(self, name: str) -> "Preset":
        """Make the variant `name` the reference of all others. Raise `TransRenderError` if there is none."""
        if name not in (names := [variant.name for variant in self.variants]):
            raise TransRenderError(
                f"--reference must name a row, not {name!r}. The rows are {', '.join(map(repr, names))}."
            )
        variants = [replace(variant, reference=None if variant.name == name else name) for variant in self.variants]
        return replace(self, variants=variants, reference=name)


def _get_conv_decoder_settings(encoder: str) -> dict[str, Any]:
    return TRANSRENDER_SETTINGS | {"encoder": encoder, "decoder": "conv"}


def _build_decoder_variants(encoder: str) -> list[Variant]:
    """Return `encoder` with the conv decoder and with the render decoder, whose reference is the former."""
    conv = Variant(f"{ENCODERS[encoder]}, conv", _get_conv_decoder_settings(encoder))
    return [conv, Variant(f"{ENCODERS[encoder]}, render", TRANSRENDER_SETTINGS | {"encoder": encoder}, conv.name)]


def _build_sampling_variant(k: float = PAPER_K, beta: float = PAPER_BETA) -> Variant:
    """Return TransRender with the point sampling parameters `k` and `beta`. Its reference has the paper's values."""
    name, default = f"k={k}, β={beta}", f"k={PAPER_K}, β={PAPER_BETA}"
    return Variant(name, TRANSRENDER_SETTINGS | {"k": k, "beta": beta}, None if name == default else default)


def _build_preset(title: str, variants: Sequence[Variant], metrics: Sequence[str] = STROKE_METRICS) -> Preset:
    """Return a preset whose reference is the first of `variants`."""
    return Preset(title, variants, "", metrics).select_reference(variants[0].name)


def _build_network_variant(network: str, **settings: int) -> Variant:
    return Variant(NETWORKS[network], {"network": network, **settings})


_NNUNET = Variant("nnU-Net 2d", is_stock=True)
_NNUNET_3D = Variant("nnU-Net 3d_fullres", is_stock=True, base="3d_fullres")
_TRANSRENDER = Variant("TransRender", TRANSRENDER_SETTINGS)
_CONFIGURATION_VARIANTS = [
    Variant("TransRender 2d", TRANSRENDER_SETTINGS | {"context": 0}),
    Variant("TransRender 2p5d", TRANSRENDER_SETTINGS, uses_context=True),
]
_BENCHMARK_VARIANTS = [
    *(_NNUNET, _NNUNET_3D, _build_network_variant("xnet"), *_build_decoder_variants("unet")),
    *_CONFIGURATION_VARIANTS,
    Variant("TransRender fast", TRANSRENDER_SETTINGS | FAST_SETTINGS),
    Variant("TransRender 2d, conv", _get_conv_decoder_settings(TRANSRENDER) | {"context": 0}),
]
_PAPER_VARIANTS = [
    *(Variant(ENCODERS[encoder], _get_conv_decoder_settings(encoder)) for encoder in ("unet", "attention_unet")),
    *(_build_network_variant("clcinet"), _build_network_variant("sannet"), _build_network_variant("dunet", context=2)),
    Variant(ENCODERS["transunet"], _get_conv_decoder_settings("transunet")),
    *(_build_network_variant("transfuse"), _TRANSRENDER),
    *(_build_network_variant("xnet"), _build_network_variant("sthardnet")),
]

PRESETS = {
    "baseline": _build_preset("TransRender and nnU-Net", [_NNUNET, _TRANSRENDER]),
    "rivals": _build_preset(
        "TransRender's and nnU-Net's configurations", [_NNUNET_3D, _NNUNET, *_CONFIGURATION_VARIANTS]
    ),
    "benchmark": _build_preset("TransRender and other networks", _BENCHMARK_VARIANTS),
    "paper": _build_preset("The published networks (Tables 2 and 3)", _PAPER_VARIANTS, PAPER_METRICS),
    "ablation": Preset(
        "Encoders and decoders (Tables 4 and 5)",
        [variant for encoder in ENCODERS for variant in _build_decoder_variants(encoder)],
        "the same encoder with the conv decoder",
        PAPER_METRICS,
    ),
    "sampling": Preset(
        "Oversampling k and the share of uncertain points β (Tables 6 and 7)",
        [
            *(_build_sampling_variant(k=k) for k in (1, 2, 3, 5)),
            *(_build_sampling_variant(beta=beta) for beta in (0.1, 0.5, 0.6, 0.8)),
        ],
        _build_sampling_variant().name,
        PAPER_METRICS,
    ),
}


def build_custom_preset(dataset: "PlannedDataset", names: Sequence[str]) -> Preset:
    """Return a preset that compares `names`, each CONFIGURATION or TRAINER:CONFIGURATION, with nnU-Net 2d.

    A row is named after its network, and also by its entry in `names` if another row has the same network. Raise
    `TransRenderError` if the plans lack a configuration, or a study cannot train it.
    """
    if not dataset.plans_file.exists():
        raise TransRenderError(f"--models takes configurations of {dataset.plans_file}. Plan the dataset first.")
    variants = {name: _build_custom_variant(dataset, name) for name in names}
    titles = [variant.name for variant in variants.values()]
    distinct = [
        replace(variant, name=f"{variant.name} ({name})") if titles.count(variant.name) > 1 else variant
        for name, variant in variants.items()
    ]
    return _build_preset("Your models and nnU-Net", [_NNUNET, *distinct])


def format_network_title(settings: Settings) -> str:
    """Return the name of the network that `settings` describe, as a paper would give it."""
    if settings.network != TRANSRENDER:
        return NETWORKS.get(settings.network, settings.network.rpartition(":")[2])
    backbone = "fast" if settings.encoder == FAST_ENCODER else settings.encoder.removeprefix("timm:")
    title = ENCODERS.get(settings.encoder, f"TransRender {backbone}") + (" 2p5d" if settings.context else "")
    published_decoder = "render" if title.startswith("TransRender") else "conv"
    return title if settings.decoder == published_decoder else f"{title}, {settings.decoder}"


def _build_custom_variant(dataset: "PlannedDataset", name: str) -> Variant:
    trainer, _, configuration = name.rpartition(":")
    if configuration not in (names := dataset.plans.available_configurations):
        raise TransRenderError(
            f"There is no configuration {configuration!r}. Add it with `transrender configure -d ID --name "
            f"{configuration}`, or choose from {', '.join(each for each in names if not each.startswith('study_'))}."
        )
    entry, entry_2d = (dataset.get_configuration(each).configuration for each in (configuration, "2d"))
    if "previous_stage" in entry:
        raise TransRenderError(f"{configuration} is the second stage of a cascade, which a study cannot train.")
    if len(entry["spacing"]) == 3:
        if trainer:
            raise TransRenderError(f"{configuration} is 3D, so only nnU-Net can train it. Name it without a trainer.")
        return Variant(f"nnU-Net {name}", is_stock=True, base=configuration)
    _require_named_architecture(configuration, overrides := get_setting_overrides(entry))
    # A configuration that differs from 2d only in its settings shares trained folds with the presets.
    base = "2d" if _strip_settings(entry) == _strip_settings(entry_2d) else configuration
    title = trainer or format_network_title(Settings.from_mapping(overrides))  # a trainer may build any network
    return Variant(title, base=base, defaults=overrides, trainer=trainer or None)


def _require_named_architecture(configuration: str, overrides: Mapping[str, Any]) -> None:
    """Raise `TransRenderError` if a table would call a default TransRender by another built-in network's name."""
    from nnunetv2_transrender.network.building import get_named_architecture  # it loads torch

    named = get_named_architecture(configuration)
    key = "encoder" if "encoder" in named else "network"
    if named.get(key, TRANSRENDER) != TRANSRENDER and not overrides.keys() & {key, "network"}:
        raise TransRenderError(
            f"The configuration {configuration} sets no {key}, so it is a TransRender. Run `transrender configure "
            f"-d ID --name {configuration} --set {key}={named[key]}`, or set {key}={TRANSRENDER} to keep it."
        )


def _strip_settings(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a plans configuration without its TransRender settings, its parent and its patch depth."""
    return {**entry, SETTINGS_KEY: None, "inherits_from": None, "patch_size": entry["patch_size"][-2:]}
