"""One BIDS image: the entities of its name, its modality, and the evidence that it is a lesion mask."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.diffusion import find_bval_file
from nnunetv2_transrender.imaging.formats import NIFTI_SUFFIXES, get_image_stem, get_image_suffix
from nnunetv2_transrender.imaging.io import read_mask
from nnunetv2_transrender.imaging.modality import (
    DIFFUSION_MAPS,
    DIFFUSION_WEIGHTED,
    Modality,
    SeriesMetadata,
    classify_series,
)
from nnunetv2_transrender.imaging.nifti import read_nifti_shape
from nnunetv2_transrender.imaging.whole_brain import is_whole_brain
from nnunetv2_transrender.utils.files import read_json

logger = logging.getLogger(__name__)

DWI, ADC = "DWI", "ADC"
DIFFUSION = (DWI, ADC)
STRUCTURAL = ("T1", "T2", "FLAIR", "CT")
DERIVATIVES = "derivatives"
SCAN_ENTITIES = ("run", "acq", "dir", "ce", "rec", "echo", "space", "res")
# BIDS allows only letters and digits in a label, but a directory's name delimits any other label too.
SUBJECT_PATTERN = re.compile(r"sub-(?!.*_ses-).+")

# Exact, since T1map, T1ce and CTA are not interchangeable with T1w and CT.
_STRUCTURAL_ALIASES = {"T1W": "T1", "T2W": "T2", "NCCT": "CT"}
_MAP_WORD = re.compile(r"(adc|trace)(map|w)?")
_MASK_WORD = re.compile(r"mask|msk|roi|seg|manual")
_SEGMENTATION_WORD = re.compile(rf"(.+-)?({_MASK_WORD.pattern})|lesion|dseg|probseg")
_LESION_WORD = re.compile(r"lesion|infarct")
_NEGATED_LESION = re.compile(r"(no[nt]?|without|minus|inv|inverse|inverted|contra|peri)-?(lesion|infarct)")
_ANATOMY_WORD = re.compile(
    r"brain|head|skull|face|ribbon|tissue|ventric|strip|freesurfer|(mri|qsi)prep|\b((hd|fsl)?bet|wm|gm|csf)\b"
)
_REVIEW_WORD = re.compile(r"manual|corrected|edited")
_get_named_modality = lru_cache(4096)(Modality.from_name)  # a dataset repeats few labels


class MaskKind(Enum):
    """The structure that a mask shows."""

    LESION = auto()
    OTHER = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class BidsFile:
    """An image path with its parsed BIDS name. The file and its sidecar are read only on demand."""

    path: Path
    subject: str  # such as "sub-01"
    session: str  # such as "ses-2", or empty
    tokens: tuple[str, ...]  # the remaining entities and the suffix, such as ("run-1", "T1w")

    @classmethod
    def from_path(cls, path: Path) -> "BidsFile | None":
        """Parse the name of `path`. Return None if it is not the name of a BIDS image."""
        if not (stem := get_image_stem(path.name)).startswith("sub-"):
            return None
        stem = get_image_stem(stem) or stem  # 3D Slicer saves x.nii.gz as x.nii.gz.seg.nrrd
        directories = path.absolute().parts[-2:-5:-1]
        subject, rest = _split_entity(stem, [name for name in directories if SUBJECT_PATTERN.fullmatch(name)])
        sessions = [name for name in directories[:2] if name.startswith("ses-") and subject in directories]
        session, rest = _split_entity(rest, sessions) if rest.startswith("ses-") else ("".join(sessions[:1]), rest)
        return cls(path, subject, session, tuple(rest.split("_"))) if rest else None

    @property
    def case(self) -> str:
        """The case name, such as "sub-01_ses-2"."""
        return f"{self.subject}_{self.session}" if self.session else self.subject

    @cached_property
    def root(self) -> Path | None:
        """The parent of the subject's directory, if the file is inside one."""
        return next((parent.parent for parent in self.path.absolute().parents if parent.name == self.subject), None)

    def get_entities(self, *keys: str) -> tuple[str, ...]:
        """Return the name's entities that have one of `keys`, such as "run-1" for "run", in the order of `keys`."""
        return tuple(token for key in keys for token in self.tokens if token.startswith(f"{key}-"))

    def matches_filter(self, name_filter: str, exactly: bool = False) -> bool:
        """Return whether the name has each token of a filter such as "sub-01_run-2" and, if `exactly`, no other."""
        requested, tokens = set(name_filter.casefold().split("_")), set(map(str.casefold, self.tokens))
        return requested <= {*self.case.casefold().split("_"), *tokens} and (not exactly or tokens <= requested)

    @cached_property
    def acquisition(self) -> dict[str, str]:
        """The labels that a scan shares with the maps and masks derived from it, by entity key."""
        labels = {}
        for key, _, label in (token.partition("-") for token in self.get_entities(*SCAN_ENTITIES)):
            if _get_named_modality(label) in (Modality.ADC, Modality.TRACE):  # acq-epiADC derives from acq-epi
                label = _MAP_WORD.sub("", label.casefold())
            labels[key] = str(int(label)) if label.isdecimal() else label.casefold()
        return {key: label for key, label in labels.items() if label}

    def conflicts_with(self, other: "BidsFile") -> bool:
        """Return whether the two files, or a mask's `source`, have different labels for one entity."""
        is_conflict = any(other.acquisition.get(key, label) != label for key, label in self.acquisition.items())
        return is_conflict or bool(self.source and self.source.conflicts_with(other))

    @cached_property
    def modality(self) -> str:
        """The scan's modality as `normalize_modality` spells it, by its sidecar or else its name. Empty for a mask."""
        named = self._named_modality
        if named not in (*DIFFUSION, *STRUCTURAL) or not self._sidecar:
            return named
        metadata = SeriesMetadata.from_sidecar(self._sidecar)
        declared = classify_series(replace(metadata, description=f"{metadata.description} {named}"))
        modality = DWI if declared in DIFFUSION_WEIGHTED else declared.value.upper()
        if declared is Modality.UNKNOWN or modality == named:
            return named
        if named in DIFFUSION and (declared is Modality.T2 or self.is_series):  # diffusion has the timing of a T2
            return named
        logger.warning("%s is read as %s, as its sidecar says, and not as %s", self.path.name, modality, named)
        return modality

    @cached_property
    def is_trace(self) -> bool:
        """Whether the name or the sidecar's ImageType denotes a trace image, rather than any DWI."""
        texts = (*self._get_labels("rec", "acq", "desc"), *self._words)
        return self.modality == DWI and (
            any(_get_named_modality(text) is Modality.TRACE and "trace" in text.casefold() for text in texts)
            or classify_series(replace(SeriesMetadata.from_sidecar(self._sidecar), description="")) is Modality.TRACE
        )

    @cached_property
    def is_series(self) -> bool | None:
        """Whether the image has several volumes, or None if that cannot be read from a NIfTI header."""
        with suppress(TransRenderError, OSError):
            if get_image_suffix(self.path.name) in NIFTI_SUFFIXES:
                return any(size > 1 for size in read_nifti_shape(self.path)[3:])
        return None

    @property
    def has_b_values(self) -> bool:
        """Whether this may be a diffusion series, from which an ADC can be computed."""
        if self.is_series is None:
            return not self.is_trace or bool(find_bval_file(self.path))
        return self.is_series

    @cached_property
    def is_mask(self) -> bool:
        """Whether the name denotes a segmentation of any structure."""
        is_scan = normalize_modality(self.tokens[-1]) in (*DIFFUSION, *STRUCTURAL)
        return not is_scan and any(_SEGMENTATION_WORD.fullmatch(word.casefold()) for word in self._words)

    @cached_property
    def descriptors(self) -> tuple[str, ...]:
        """The tokens that may name a mask's structure. Other entities, such as acq-stroke, describe its scan."""
        words = (word for word in self._words if normalize_modality(word) not in (*DIFFUSION, *STRUCTURAL))
        tokens = map(str.casefold, (*self.get_entities("label", "desc"), *words))
        return tuple(token for token in tokens if not _MASK_WORD.fullmatch(token))

    @cached_property
    def mask_kind(self) -> MaskKind:
        """The structure of a mask by its sidecar's Type, else its name, else its derivative's name and its voxels."""
        text, suffix = " ".join(self.descriptors), self.tokens[-1].casefold()
        declared = str(self._sidecar.get("Type")).casefold()
        if suffix == "probseg" or declared in ("brain", "face") or _NEGATED_LESION.search(text):
            return MaskKind.OTHER
        is_lesion = bool(_LESION_WORD.search(text)) or "label-l" in self.descriptors
        if not (_SEGMENTATION_WORD.fullmatch(suffix) or _REVIEW_WORD.fullmatch(suffix)):  # such as mask_old
            return MaskKind.UNKNOWN
        if declared == "lesion" or is_lesion:
            return MaskKind.LESION
        if _ANATOMY_WORD.search(text) or suffix == "dseg" or "-" in suffix:  # ISLES 2024 has lvo-msk and cow-msk
            return MaskKind.OTHER
        pipeline = self.root.name.casefold() if self.root and self.root.parent.name == DERIVATIVES else ""
        is_implied = any(pattern.search(f"{text} {pipeline}") for pattern in (_LESION_WORD, _REVIEW_WORD))
        if not is_implied and _ANATOMY_WORD.search(pipeline.replace("_", " ")):
            return MaskKind.OTHER
        if self._fills_brain():
            return MaskKind.OTHER
        is_other_label = bool(self.get_entities("label")) and "stroke" not in text
        is_plain = not text or "stroke" in text
        return MaskKind.LESION if (is_implied or is_plain) and not is_other_label else MaskKind.UNKNOWN

    @cached_property
    def source(self) -> "BidsFile | None":
        """The scan that a mask's sidecar names first among its Sources. Its path is relative to an unknown root."""
        with suppress(LookupError, TypeError, AttributeError):
            file = BidsFile.from_path(Path(self._sidecar["Sources"][0].rpartition(":")[2])) if self.is_mask else None
            return file if file and not file.is_mask else None
        return None

    @property
    def source_modalities(self) -> set[str]:
        """The modalities of the scan on which a mask was drawn, if its sidecar or name tells. DWI implies ADC."""
        names = [self.source._named_modality] if self.source else [*self._words, *self._get_labels("space")]
        modalities = set(map(normalize_modality, names)) & {*DIFFUSION, *STRUCTURAL}
        return modalities | set(DIFFUSION) if modalities & set(DIFFUSION) else modalities

    @property
    def _named_modality(self) -> str:
        if self.is_mask or {"phase", "real", "imag"} & set(self._get_labels("part")):
            return ""
        modality = normalize_modality(suffix := self.tokens[-1])
        if modality == DWI and suffix.casefold() not in ("dwi", "trace", "tracew"):
            return suffix.upper()
        named = {_get_named_modality(text) for text in (*self._get_labels("rec", "acq", "desc"), *self._words)}
        overrides = (Modality.LOCALIZER, *(DIFFUSION_MAPS if modality in DIFFUSION else ()))
        return next((override.value.upper() for override in overrides if override in named), modality)

    @property
    def _words(self) -> list[str]:
        """The suffix, and the tokens before it that are not entities, as in dwi_brain_mask."""
        return [*(token for token in self.tokens[:-1] if "-" not in token), self.tokens[-1]]

    @cached_property
    def _sidecar(self) -> dict[str, Any]:
        try:
            content = read_json(get_sidecar_path(self.path))
        except OSError:
            return {}
        except TransRenderError as error:
            logger.warning("The sidecar is ignored: %s", error)
            return {}
        return content if isinstance(content, dict) else {}

    def _get_labels(self, *keys: str) -> list[str]:
        return [entity.partition("-")[2] for entity in self.get_entities(*keys)]

    def _fills_brain(self) -> bool:
        with suppress(TransRenderError, OSError):  # reported when the case is loaded
            return is_whole_brain(read_mask(self.path))
        return False


def normalize_modality(channel: str) -> str:
    """Return the canonical modality of a channel name or BIDS suffix, such as "T1" for "t1" and "T1w"."""
    if (modality := _get_named_modality(channel)) in (*DIFFUSION_WEIGHTED, Modality.ADC):
        return ADC if modality is Modality.ADC else DWI
    return _STRUCTURAL_ALIASES.get(channel.upper(), channel.upper())


def get_sidecar_path(image: Path) -> Path:
    """Return the path of an image's JSON sidecar."""
    return image.with_name(f"{get_image_stem(image.name)}.json")


def _split_entity(text: str, directories: list[str]) -> tuple[str, str]:
    """Split the first entity off `text`. It ends at an underscore, unless it is the name of one of `directories`."""
    entity = next((name for name in directories if text.startswith(f"{name}_")), text.partition("_")[0])
    return entity, text[len(entity) + 1 :]
