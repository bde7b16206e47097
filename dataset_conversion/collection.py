"""What a source module returns: cases and the paths of their files, before any image is read."""

from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain
from pathlib import Path

from nnunetv2_transrender.data.cases import Case
from nnunetv2_transrender.data.channels import Alignment
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.formats import split_selector
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory


@dataclass(frozen=True)
class SourceChannel:
    """An input channel that a source provides, and how it is preprocessed."""

    name: str
    alignment: Alignment = Alignment.SAME_GRID
    optional: bool = False  # converted only on request
    warning: str | None = None  # why this may not be a channel; the user must then pass --channels
    strip_skull: bool = False


@dataclass(frozen=True)
class InheritedMetadata:
    """Metadata of a base dataset's case that cannot be recomputed from its converted files."""

    signatures: list[list[str]]  # per channel: of the source image, then of the skull-stripped image if any
    repairs: str
    unreviewed: bool


@dataclass
class SourceCase:
    """The files that a source has for one case. `load_source_case` reports missing and duplicate files."""

    name: str
    subject: str
    site: str = ""
    images: dict[str, list[Path]] = field(default_factory=dict)  # all matching files, by channel name
    masks: list[Path] = field(default_factory=list)
    merge_masks: bool = False  # whether several mask files are one per lesion, rather than duplicates
    mask_expected: bool = True
    same_scan_as: str | None = None  # a case reported to be the same scan, though their voxels may differ
    auxiliary_scans: list[Path] = field(default_factory=list)  # read to detect duplicates, even if not converted
    extra_columns: dict[str, str] = field(default_factory=dict)  # such as age; copied to cases.csv
    error: str | None = None
    brain_mask: Path | None = None
    ambiguity_hints: dict[str, str] = field(default_factory=dict)  # how to select one file, by channel or "mask"
    inherited: InheritedMetadata | None = None  # set if the files are those of the base dataset

    def add_image(self, channel_name: str, path: Path) -> None:
        """Add `path` to the files that match `channel_name`."""
        self.images.setdefault(channel_name, []).append(path)

    def to_case(self) -> Case:
        """Return a `Case` with only the name and the columns that identify the patient."""
        return Case(self.name, columns={"subject": self.subject, "group": self.same_scan_as or ""})

    @property
    def is_unreviewed(self) -> bool:
        """Whether the mask is a prediction that was neither corrected nor accepted."""
        if self.inherited:
            return self.inherited.unreviewed
        return any(MaskDirectory.is_unreviewed(file) for file, _ in map(split_selector, self.masks))

    @property
    def paths(self) -> list[Path]:
        """The paths of all images, lesion masks and the brain mask."""
        return [*chain(*self.images.values()), *self.masks, *filter(None, [self.brain_mask])]


class ForegroundPolicy(Enum):
    """Which foreground values a source's masks may contain when --label is not given. All of them mean lesion."""

    ONE_PER_MASK = auto()
    ONE_PER_DATASET = auto()  # two values in different masks could be two classes
    ANY_NONZERO = auto()


@dataclass(frozen=True)
class Collection:
    """The cases, channels and metadata of one source dataset."""

    name: str  # the default name of the nnU-Net dataset
    release: str
    citation: str
    channels: tuple[SourceChannel, ...]
    cases: list[SourceCase]
    foreground_policy: ForegroundPolicy = ForegroundPolicy.ONE_PER_MASK
    published_case_count: int | None = None  # of the complete release
    fixed_channel_order: bool = True  # whether all datasets from this source order their channels identically
    keep_unlabelled: bool = True  # convert cases without masks too, as `transrender predict` cannot read the source
    messages: tuple[str, ...] = ()  # for the summary
    subject_errors: tuple[str, ...] = ()  # why a patient might span folds; each one prevents splitting
    unmatched_images: tuple[Path, ...] = ()  # images that belong to no case
    simulated: bool = False


class ConversionError(TransRenderError):
    """Raised for an invalid source, option or destination."""
