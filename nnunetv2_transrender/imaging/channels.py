"""The modality that a channel name requires, and the check of a series against it."""

from dataclasses import replace

from nnunetv2_transrender.imaging.modality import (
    DIFFUSION_WEIGHTED,
    MAX_UNWEIGHTED_B_VALUE,
    Modality,
    SeriesMetadata,
    classify_series,
    list_named_modalities,
)
from nnunetv2_transrender.imaging.volume import ImageError

# The modalities that can provide a channel, besides its own.
_SUBSTITUTES = {
    Modality.TRACE: DIFFUSION_WEIGHTED,
    Modality.RAW_DIFFUSION: DIFFUSION_WEIGHTED,
    Modality.ADC: DIFFUSION_WEIGHTED,
    Modality.T2: (Modality.B0,),
}


def is_adc_channel(channel: str) -> bool:
    """Return whether the channel name denotes an ADC map of either kind."""
    return Modality.from_name(channel) in (Modality.ADC, Modality.EXPONENTIAL_ADC)


def is_trace_channel(channel: str) -> bool:
    """Return whether a diffusion series provides its trace image for the channel, as for "DWI" and "dwi_b0"."""
    return not is_adc_channel(channel) and Modality.TRACE in list_named_modalities(channel)


def is_compatible(modality: Modality, channel: str) -> bool:
    """Return whether a series of `modality` may provide `channel`. A localiser provides none."""
    expected = Modality.from_name(channel)
    if modality is Modality.LOCALIZER:
        return expected is modality
    return Modality.UNKNOWN in (modality, expected) or modality in (expected, *_SUBSTITUTES.get(expected, ()))


def check_single_volume(metadata: SeriesMetadata, channel: str) -> bool:
    """Return whether `metadata` identifies the modality of a 3D image. Raises `ImageError` if it contradicts `channel`.

    A description with no acquisition parameters to support it never contradicts.
    """
    modality, expected = classify_series(metadata), Modality.from_name(channel)
    b_value = max(metadata.b_values, default=None)
    if b_value is not None:
        found = f"found one volume at b={b_value:.0f}"
        if is_adc_channel(channel) and modality in (Modality.B0, *DIFFUSION_WEIGHTED):
            raise ImageError(f"{found}, not an ADC; pass the ADC map or the whole series")
        is_unweighted = b_value <= MAX_UNWEIGHTED_B_VALUE and modality in (Modality.B0, Modality.UNKNOWN)
        if expected is Modality.TRACE and is_unweighted:
            raise ImageError(f"{found}, not a {channel}; pass the trace or the whole series")
    if is_compatible(modality, channel) and not (is_adc_channel(channel) and modality in DIFFUSION_WEIGHTED):
        return modality is not Modality.UNKNOWN
    has_parameters = metadata.b_values or metadata.sequence or metadata.echo_ms
    if has_parameters or classify_series(replace(metadata, description="")) is not Modality.UNKNOWN:
        raise ImageError(f"its metadata gives the modality {modality.value}, which cannot be the channel {channel}")
    return False
