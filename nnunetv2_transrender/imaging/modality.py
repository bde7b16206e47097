"""Classification of a series from its metadata, and of a channel from its name."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

from nnunetv2_transrender.imaging.dicom.tags import (
    FRAME_TAGS,
    PHILIPS_TECHNIQUE,
    FrameTags,
    iter_frame_tags,
    parse_numbers,
    split_terms,
)

if TYPE_CHECKING:
    from pydicom import Dataset

MAX_UNWEIGHTED_B_VALUE = 50


class Modality(Enum):
    """The contrast of a series. Each value is the name used in messages."""

    RAW_DIFFUSION = "raw diffusion"
    TRACE = "trace"
    B0 = "b=0"
    ADC = "ADC"
    EXPONENTIAL_ADC = "exponential ADC"
    FA = "FA"
    T1 = "T1"
    T2 = "T2"
    FLAIR = "FLAIR"
    CT = "CT"
    LOCALIZER = "localiser"
    UNKNOWN = "unknown"

    @classmethod
    def from_name(cls, text: str) -> "Modality":
        """Return the modality that a channel name, BIDS suffix or label denotes. "dwi" denotes `TRACE`."""
        return next(iter(list_named_modalities(text)), cls.UNKNOWN)


DIFFUSION_WEIGHTED = (Modality.RAW_DIFFUSION, Modality.TRACE)
DIFFUSION_MAPS = (Modality.EXPONENTIAL_ADC, Modality.ADC, Modality.FA)

# A token ends at a non-letter or at a change of case, as in "isoDWI", "ADCmap" and "DWITrace".
_TOKEN_START = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]))"
_TOKEN_END = r"(?:(?![A-Za-z])|(?<![A-Z])(?=[A-Z])|(?<![a-z])(?=[A-Z]?[a-z]))"
# In order of precedence: "dwi_ADC" is an ADC, "T1_FLAIR" is T1-weighted, and "T2_FLAIR" is a FLAIR.
_NAME_PATTERNS = {
    modality: re.compile(f"{_TOKEN_START}(?i:{tokens}){_TOKEN_END}")
    for modality, tokens in {
        Modality.LOCALIZER: r"locali[sz]er|(aa)?(head)?scout|(smart)?survey|topogram|(3|three|tri).?pl(ane)?|loc",
        Modality.EXPONENTIAL_ADC: r"(e|exp|exponential)[ _-]?adc(map)?|exponential.apparent|(?<=.[_ ])exp$",
        Modality.ADC: r"([dmr]|iso|mean|avg?|dwi|trace)?adc(maps?|w)?|apparent.?diffusion",
        Modality.FA: r"(col)?fa(map)?(?![ _=-]?\d)|fractional.?aniso(tropy|\.)?",
        Modality.B0: r"(dwi)?b[ =_-]?0+(?![\d.])(?!.*[1-9]\d00)",
        Modality.TRACE: r"([ders]|iso|mean|avg)?(dwi|trace|diff(usion)?)(trace)?(w|weighted|map|img|image)?"
        r"|(dwi)?b1000(?!\d)",
        Modality.RAW_DIFFUSION: r"dti|dmri",
        Modality.T1: r"[se]?t1(?!\d)[a-z]*|mp.?rage(ised)?|f?spgr|bravo",
        Modality.FLAIR: r"flair|dark.?fluid",
        Modality.T2: r"[se]?t2(?!\d|w?[ _-]?(\*|star))",
        Modality.CT: r"(nc|ce|cb)?ct[ap]?",
    }.items()
}


def list_named_modalities(text: str) -> list[Modality]:
    """List the modalities that whole tokens of `text` denote, the most specific first."""
    return [modality for modality, pattern in _NAME_PATTERNS.items() if pattern.search(text)]


_SEQUENCE_KEYWORDS = ("ScanningSequence", "SequenceVariant", "EchoPulseSequence", "AcquisitionContrast")
_TIME_KEYWORDS = (("RepetitionTime",), ("EchoTime", "EffectiveEchoTime"), ("InversionTime", "InversionTimes"))
METADATA_TAGS: tuple[str | int, ...] = (
    *("SpecificCharacterSet", "Modality", "SeriesDescription", "ProtocolName", "EchoPlanarPulseSequence"),
    *_SEQUENCE_KEYWORDS,
    *(keyword for keywords in _TIME_KEYWORDS for keyword in keywords),
    *FRAME_TAGS,
)
"""The tags that `SeriesMetadata.from_dicom` reads, for `pydicom.dcmread(specific_tags=...)`."""


@dataclass(frozen=True)
class SeriesMetadata:
    """The acquisition parameters that determine the modality of a series."""

    dicom_modality: str = ""
    """The Modality tag, such as "MR" or "CT"."""
    image_type: frozenset[str] = frozenset()
    """The ImageType tokens that all images share."""
    b_values: tuple[float, ...] = ()
    """The distinct b-values in s/mm², ascending."""
    is_directional: bool | None = None
    """Whether any weighted image has a gradient direction, or None if no tag tells."""
    sequence: frozenset[str] = frozenset()
    """The tokens of ScanningSequence, SequenceVariant and their equivalents in enhanced files."""
    repetition_ms: float | None = None
    echo_ms: float | None = None
    inversion_ms: float | None = None
    description: str = ""

    @classmethod
    def from_dicom(cls, headers: Iterable["Dataset"]) -> "SeriesMetadata":
        """Summarise the `headers` of one series. One header per distinct b-value and ImageType is sufficient."""
        return cls.from_frames([frame for header in headers for frame in iter_frame_tags(header)])

    @classmethod
    def from_frames(cls, frames: list[FrameTags]) -> "SeriesMetadata":
        """Summarise `frames`, ignoring maps and localisers that are stored in a series of other images."""
        frames = [frame for frame in frames if not classify_image_type(frame.image_type)] or frames
        if not frames:
            return cls()
        first, b_values = frames[0], [frame.b_value for frame in frames]
        weighted = [frame for frame, b in zip(frames, b_values, strict=True) if (b or 0) > MAX_UNWEIGHTED_B_VALUE]
        directions = {frame.is_directional for frame in weighted} - {None}
        sequence = split_terms(first.get_text(*_SEQUENCE_KEYWORDS))
        if first.get_text("EchoPlanarPulseSequence") == "YES":
            sequence |= {"EP"}
        if "dwi" in str(first.get_private_values(PHILIPS_TECHNIQUE)).casefold():
            sequence |= {"DIFFUSION"}
        repetition_ms, echo_ms, inversion_ms = (first.get_number(*keywords) for keywords in _TIME_KEYWORDS)
        return cls(
            dicom_modality=first.get_text("Modality"),
            image_type=frozenset.intersection(*(frame.image_type for frame in frames)),
            # Several vendors omit the b-value of the unweighted images in a diffusion series.
            b_values=tuple(sorted({b or 0.0 for b in b_values if weighted or b is not None})),
            is_directional=any(directions) if directions else None,
            sequence=sequence,
            repetition_ms=repetition_ms,
            echo_ms=echo_ms,
            inversion_ms=inversion_ms,
            description=first.get_text("SeriesDescription") or first.get_text("ProtocolName"),
        )

    @classmethod
    def from_sidecar(cls, json_dict: Mapping[str, Any], b_values: Iterable[float] | None = None) -> "SeriesMetadata":
        """Summarise a JSON sidecar of dcm2niix or BIDS, with the `b_values` of the image's volumes, if known."""

        def get_text(*keys: str) -> str:
            return " ".join(str(json_dict[key]) for key in keys if json_dict.get(key))

        def get_milliseconds(key: str) -> float | None:
            return next((1000 * seconds for seconds in parse_numbers([json_dict.get(key)])), None)

        values = [] if b_values is None else [float(b) for b in b_values]
        weighted = [b for b in values if b > MAX_UNWEIGHTED_B_VALUE]
        return cls(
            dicom_modality=get_text("Modality"),
            image_type=split_terms(get_text("ImageType", "ImageTypeText")),
            b_values=tuple(sorted(set(values))),
            is_directional=len(weighted) > len({round(b, -2) for b in weighted}) or None,  # a shell is repeated
            sequence=split_terms(get_text(*_SEQUENCE_KEYWORDS)),
            repetition_ms=get_milliseconds("RepetitionTime"),
            echo_ms=get_milliseconds("EchoTime"),
            inversion_ms=get_milliseconds("InversionTime"),
            description=get_text("SeriesDescription") or get_text("ProtocolName"),
        )


_IMAGE_TYPE_TOKENS = {
    Modality.LOCALIZER: {"LOCALIZER", "SCOUT"},
    Modality.EXPONENTIAL_ADC: {"EADC", "EXP", "EXPONENTIAL", "ATTNTD"},
    Modality.ADC: {"ADC"},
    Modality.FA: {"FA", "COLFA", "ANISO"},
    # Projections, screenshots, phase images, and other parametric maps.
    Modality.UNKNOWN: {"MIP", "MINIP", "MNIP", "PROJECTION", "SCREEN", "P", "PHASE", "PERFUSION", "TENSOR", "MAP"},
}
TRACE_TOKENS = {"TRACEW", "TRACE", "ISOTROPIC", "ISO", "ISODWI", "BVALUE"}


def classify_image_type(image_type: frozenset[str]) -> Modality | None:
    """Return the modality of a map, localiser or other by-product that `image_type` declares, otherwise None."""
    return next((modality for modality, tokens in _IMAGE_TYPE_TOKENS.items() if tokens & image_type), None)


def classify_series(metadata: SeriesMetadata) -> Modality:
    """Classify a series by ImageType, b-values and sequence parameters, in that order.

    The description only selects among the modalities that these leave possible.
    """
    default, alternatives = _list_candidates(metadata)
    named = list_named_modalities(metadata.description)
    return next((modality for modality in named if modality in alternatives), default)


def _list_candidates(metadata: SeriesMetadata) -> tuple[Modality, Collection[Modality]]:
    """Return the modality that `metadata` implies, and those that a description may select instead."""
    if metadata.dicom_modality not in ("", "MR", "CT"):
        return Modality.UNKNOWN, ()
    if declared := classify_image_type(metadata.image_type):
        # Some scanners declare an exponential ADC as an ADC.
        return declared, (Modality.EXPONENTIAL_ADC,) if declared is Modality.ADC else ()
    if metadata.dicom_modality == "CT":
        return Modality.CT, (Modality.LOCALIZER,)

    terms = metadata.image_type | metadata.sequence
    is_gradient_echo = bool(terms & {"GR", "GRADIENT"}) and not terms & {"SE", "SPIN"}
    is_diffusion = "DIFFUSION" in terms or ("EP" in terms and not is_gradient_echo)
    if max(metadata.b_values, default=0) > MAX_UNWEIGHTED_B_VALUE:
        return _list_weighted_candidates(metadata)
    # GE and Philips store b=0 in anatomical series too, so it counts only for a diffusion or unspecified sequence.
    if metadata.b_values and (is_diffusion or not metadata.sequence):
        if terms & TRACE_TOKENS:
            return Modality.B0, ()
        if "DERIVED" in terms:
            return Modality.UNKNOWN, (*DIFFUSION_MAPS, Modality.B0)
        return Modality.B0, DIFFUSION_MAPS
    if terms & TRACE_TOKENS and is_diffusion:
        return Modality.TRACE, (Modality.B0,)
    if is_diffusion:
        return Modality.UNKNOWN, (*DIFFUSION_MAPS, *DIFFUSION_WEIGHTED, Modality.B0, Modality.LOCALIZER)
    default, alternatives = _list_anatomical_candidates(metadata, is_gradient_echo)
    # A localiser can have any contrast, and a derived map inherits the parameters of its source.
    return default, (*alternatives, Modality.LOCALIZER, *(DIFFUSION_MAPS if "DERIVED" in terms else ()))


def _list_weighted_candidates(metadata: SeriesMetadata) -> tuple[Modality, Collection[Modality]]:
    """Return the candidates for a series with a b-value above `MAX_UNWEIGHTED_B_VALUE`."""
    if metadata.image_type & TRACE_TOKENS:
        return Modality.TRACE, ()
    # A map often retains one b-value of its source, and never several.
    may_be_map = len(metadata.b_values) == 1
    if may_be_map and "DERIVED" in metadata.image_type:
        return Modality.UNKNOWN, (*DIFFUSION_MAPS, *DIFFUSION_WEIGHTED)
    if metadata.is_directional:
        return Modality.RAW_DIFFUSION, ()
    raw = (Modality.RAW_DIFFUSION,) if metadata.is_directional is None else ()
    return Modality.TRACE, (*raw, *(DIFFUSION_MAPS if may_be_map else ()))


def _list_anatomical_candidates(
    metadata: SeriesMetadata, is_gradient_echo: bool
) -> tuple[Modality, Collection[Modality]]:
    """Return the candidates for a series without evidence of diffusion weighting, from its timing in ms."""
    sequence, repetition, echo = metadata.sequence, metadata.repetition_ms, metadata.echo_ms
    inversion = metadata.inversion_ms or 0
    for term, modality in (("T1", Modality.T1), ("FLUID", Modality.FLAIR)):  # AcquisitionContrast
        if term in sequence:
            return modality, ()
    if not repetition or not echo:
        return Modality.UNKNOWN, set(Modality) - ({Modality.CT} if metadata.dicom_modality else set())
    if echo <= 30:
        is_prepared = 300 <= inversion <= 1500 or (not inversion and is_gradient_echo and "MP" in sequence)
        if is_prepared or (sequence & {"SE", "SPIN"} and repetition <= 1000):
            return Modality.T1, ()
        return Modality.UNKNOWN, (Modality.T1,)  # angiograms and field maps have the same timing
    if echo < 60 or repetition < 1000 or is_gradient_echo or 0 < inversion < 1400:
        return Modality.UNKNOWN, ()
    if inversion or "IR" in sequence:
        return Modality.FLAIR, ()
    # Exports often lack the inversion time, and Philips declares its echo-planar diffusion as a spin echo.
    return Modality.T2, (Modality.FLAIR, *((Modality.B0,) if metadata.b_values else DIFFUSION_WEIGHTED))
