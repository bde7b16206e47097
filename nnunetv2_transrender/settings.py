"""TransRender's settings, kept under the `transrender` key of a plans configuration."""

import copy
import difflib
from collections.abc import Iterable, Mapping
from pathlib import PureWindowsPath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nnunetv2_transrender.errors import TransRenderError

SETTINGS_KEY = "transrender"
# nnU-Net builds the network without dataset.json, so the trainer copies these values into the plans.
REGIONS_KEY = "transrender_regions"
SITES_KEY = "transrender_sites"
NO_PRETRAINING = "none"
TRANSRENDER = "transrender"
FAST_ENCODER = "timm:convnext_atto.d2_in1k"
RESIDUAL_DECODER = "residual"
FAST_SETTINGS = {"encoder": FAST_ENCODER, "decoder": RESIDUAL_DECODER, "context": 1}
MODULES_VARIABLE = "TRANSRENDER_NETWORK_MODULES"
# Prediction depends on these, so all folds of a model must share them.
MODEL_SETTINGS = ("encoder", "decoder", "context", "point_share", "min_points")
# These decide which weights a network has.
ARCHITECTURE_SETTINGS = ("network", "encoder", "decoder")
# These adapt a training to its machine, and do not affect the model.
MACHINE_SETTINGS = ("pool_gb", "checkpoint_minutes")

UnitInterval = Annotated[float, Field(ge=0, le=1)]
NonNegative = Annotated[float, Field(ge=0)]
PositiveCount = Annotated[int, Field(ge=1)]
NonEmptyText = Annotated[str, Field(min_length=1)]


class Settings(BaseModel):
    """The hyperparameters, described in docs/settings.md. `None` leaves the choice to the trainer."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    network: NonEmptyText = TRANSRENDER  # network/building.py validates these three names
    encoder: NonEmptyText = TRANSRENDER
    decoder: NonEmptyText = "render"
    context: Annotated[int, Field(ge=0, le=4)] = 0
    point_share: UnitInterval = 0.125
    min_points: PositiveCount = 256
    mirrored_axes: Literal[1, 2] | None = None
    k: Annotated[float, Field(ge=1)] = 3.0
    beta: UnitInterval = 0.7
    point_weight: NonNegative = 0.7
    slice_dice: UnitInterval = 0.5
    shading: UnitInterval = 0.25
    channel_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0

    pretrained: NonEmptyText | None = None
    start_from: NonEmptyText | None = None
    skull: Literal["parent", "keep"] = "parent"
    epochs: PositiveCount | None = None
    iterations_per_epoch: PositiveCount = 250
    minutes: Annotated[float, Field(gt=0)] | None = None
    batch_size: Annotated[int, Field(ge=2, le=4096)] | None = None
    learning_rate: NonNegative | None = None
    transformer_learning_rate: NonNegative | None = None
    weight_decay: NonNegative = 0.01
    patience: Annotated[int, Field(ge=0)] = 0
    seed: Annotated[int, Field(ge=0)] = 0

    pool_gb: NonNegative | None = None
    checkpoint_minutes: NonNegative = 4.0

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "Settings":
        """Validate `values`. Raise `TransRenderError` for an unknown name or an invalid value."""
        validate_setting_names(values)
        try:
            return cls(**values)
        except ValidationError as error:
            detail = error.errors()[0]
            rule = detail["msg"].partition(" should ")[2]
            raise TransRenderError(f"The setting {detail['loc'][0]} must {rule}, not {detail['input']!r}.") from None

    def copy_with(self, **changes: Any) -> "Settings":
        """Return a validated copy with `changes` applied."""
        return self.from_mapping(self.model_dump() | changes)

    @property
    def depth(self) -> int:
        """The number of slices of each channel in the network's input."""
        return 2 * self.context + 1

    @property
    def mirror_axes(self) -> tuple[int, ...]:
        """The axes that prediction mirrors: -2 for rows and -1 for columns. Models without the setting mirror both."""
        return (-2, -1)[-(self.mirrored_axes or 2) :]

    @property
    def external_module(self) -> str | None:
        """The user's module, if `network` has the form "module:name"."""
        module, colon, _ = self.network.partition(":")
        return module if colon else None

    @property
    def is_pretrained(self) -> bool:
        """Whether training starts from a trained model or from pretrained weights."""
        return bool(self.start_from) or (self.pretrained or "").lower() != NO_PRETRAINING

    @property
    def model_shape(self) -> dict[str, Any]:
        """The values of `MODEL_SETTINGS`."""
        return self.model_dump(include=set(MODEL_SETTINGS))


def validate_setting_names(keys: Iterable[str]) -> None:
    """Raise `TransRenderError`, suggesting the closest name, if one of `keys` is not a setting."""
    names = list(Settings.model_fields)
    for key in keys:
        if key not in names:
            hint = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(key, names, n=1))
            raise TransRenderError(f"There is no setting {key!r}.{hint} The settings are {', '.join(names)}.")


def get_setting_overrides(configuration: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a plans `configuration` sets explicitly."""
    overrides = configuration.get(SETTINGS_KEY, {})
    if not isinstance(overrides, dict):
        raise TransRenderError(f"The plans' {SETTINGS_KEY!r} entry must map settings to values, not be {overrides!r}.")
    return dict(overrides)


def get_settings(configuration: Mapping[str, Any]) -> Settings:
    """Return the settings of a plans `configuration`. Raise `TransRenderError` if TransRender cannot run it."""
    settings = Settings.from_mapping(get_setting_overrides(configuration))
    patch_size = configuration["patch_size"]
    is_3d = len(configuration["spacing"]) != 2 or (len(patch_size) != 2 and not settings.context)
    if is_3d or "previous_stage" in configuration:
        raise TransRenderError(
            f"TransRender is a 2D network, but this is a 3D configuration (patch size {patch_size}). "
            "Use 2d, or 2p5d after `transrender configure -d ID --name 2p5d`."
        )
    if settings.context and len(patch_size) != 3:
        raise TransRenderError(
            f"context={settings.context} needs a patch of several slices, not {patch_size}. "
            "Set it with `transrender configure`, which adds the depth."
        )
    return settings


def strip_plans_paths(plans: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `plans` with paths cut to base names, since a path may identify a user or a patient."""
    plans = copy.deepcopy(dict(plans))
    for settings in (entry.get(SETTINGS_KEY, {}) for entry in plans["configurations"].values()):
        settings.update(get_path_basenames(settings))
    return plans


def get_path_basenames(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the base name of each setting that may be a path, split at either kind of slash."""
    return {key: PureWindowsPath(settings[key]).name for key in ("pretrained", "start_from") if settings.get(key)}
