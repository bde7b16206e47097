"""A directory of masks, with each mask's provenance and the rules for overwriting it.

A prediction stores its provenance twice: in the mask's header, which a copy retains, and in `.transrender/cases/`,
for viewers that drop the header. A mask with neither is unmanaged. A record describes only its own case, and contains
neither scan paths nor voxels.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nnunetv2_transrender.data.bids_file import BidsFile
from nnunetv2_transrender.data.bids_names import find_masks, format_ambiguity
from nnunetv2_transrender.data.bids_tree import BidsTree
from nnunetv2_transrender.data.cases import Case, format_case_list
from nnunetv2_transrender.data.scan_files import list_unused_paths
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.dicom.segmentation_reader import is_automatic_segmentation
from nnunetv2_transrender.imaging.formats import (
    READABLE_SUFFIXES,
    WRITABLE_SUFFIXES,
    format_file_names,
    get_image_stem,
    split_selector,
)
from nnunetv2_transrender.migrations.outputs import consume_legacy_models, matches_legacy_digest, migrate_provenance
from nnunetv2_transrender.models.trained_model import ModelIdentity
from nnunetv2_transrender.models.training_cases import CaseFingerprint, TrainingCaseIndex
from nnunetv2_transrender.outputs.managed_directory import REPORT_INDEX, ManagedDirectory, Manifest
from nnunetv2_transrender.outputs.mask_header import read_header_json, write_header_json
from nnunetv2_transrender.outputs.voxel_digest import VoxelDigest
from nnunetv2_transrender.utils.files import (
    METADATA_DIRECTORY,
    compute_file_digest,
    read_json,
    remove_staged_files,
    write_json,
)

UNSEEN, SUSPECT = "unseen", "suspect"
CONVERTED_SCANS_DIRECTORY, BRAIN_MASKS_DIRECTORY = _AUXILIARY_DIRECTORIES = "converted_scans", "brain_masks"
_NNUNET_SUFFIXES = (".json", ".npz", ".pkl")  # of the files that nnU-Net's commands write beside their masks


class MaskProvenance(BaseModel):
    """The stored record of one prediction: its model, inputs, output files and review status."""

    model_config = ConfigDict(frozen=True)

    model: ModelIdentity
    files: dict[str, str] = {}  # digest by relative path, the mask first; of the bytes as first written
    voxels: VoxelDigest | None = None  # of the predicted mask; None if it is not a 3D image
    scans: tuple[str, ...] = ()  # the signature of each channel
    source: tuple[str, str] = ("", "")  # see `Case.source`
    flags: tuple[str, ...] = ()  # warnings that the case differs from the training scans
    disagreement: float | None = None  # among folds and mirrored predictions, from 0 to 1
    seen: str = SUSPECT  # overlap with the model's training data: `UNSEEN`, `SUSPECT` or the reason for a match
    accepted: bool = False  # the user reviewed the mask and found nothing to correct
    edited: bool = Field(default=False, exclude=True)

    @classmethod
    def from_header(cls, mask: Path) -> "MaskProvenance | None":
        """Return the record in the header of `mask`, if any. Raise `TransRenderError` if it is malformed."""
        try:
            content = read_header_json(mask)
            return None if content is None else cls.model_validate({**content, "files": {mask.name: ""}})
        except (ValueError, TypeError, RecursionError):
            raise TransRenderError(f"The provenance in the header of {mask} is damaged. Restore that file.") from None

    def write_header(self, mask: Path) -> None:
        """Store `header_content` in the header of `mask`."""
        if self.voxels:
            write_header_json(mask, self.header_content)

    @property
    def header_content(self) -> dict[str, Any]:
        """The record as JSON, without the fields that derive from case names and paths."""
        return self.model_dump(mode="json", exclude={"files", "source"})

    @property
    def reviewed(self) -> bool:
        """Whether the user edited or accepted the mask."""
        return self.edited or self.accepted

    @property
    def mask(self) -> str:
        """The mask's path relative to its `MaskDirectory`."""
        return next(iter(self.files))

    @property
    def mask_digest(self) -> str:
        """A cache key for the mask's voxels that header updates preserve. Empty if it is edited or a copy."""
        return "" if self.edited else next(iter(self.files.values()), "")

    def is_same_prediction(self, other: "MaskProvenance") -> bool:
        """Return whether `other` has the same model, scans, flags and predicted voxels."""
        return all(getattr(self, name) == getattr(other, name) for name in ("model", "scans", "flags", "voxels"))

    def matches_scans(self, signatures: Sequence[str]) -> bool:
        """Return whether the signature of the mask's first channel is in `signatures`, or is unknown."""
        return not self.scans or self.scans[0] in signatures


class MaskDirectory(ManagedDirectory):
    """Overwrites a mask only if it is an unreviewed prediction of the same scan, and its replacement is staged."""

    def list_masks(self, prefer: Sequence[str] = ()) -> dict[str, Path]:
        """Return each case's mask. A correction saved beside its prediction takes precedence.

        `prefer` holds name filters such as desc-lesionAcute, which select among a BIDS session's masks.
        Raise `TransRenderError` if there is no mask, or a case's mask is ambiguous.
        """
        if not self.path.is_dir():
            raise TransRenderError(f"{self.path} is not a directory")
        path = self.path.resolve()
        is_in_output = any((path.parent / name).exists() for name in (METADATA_DIRECTORY, "plans.json"))
        if path.name in _AUXILIARY_DIRECTORIES and is_in_output:
            contents = path.name.replace("_", " ")
            raise TransRenderError(f"{self.path} contains {contents}. The lesion masks are in {path.parent}.")
        if not (matches := self.group_masks(prefer)):
            expected = (
                "named like sub-01_label-lesion_mask.nii.gz" if self._tree else f"({', '.join(READABLE_SUFFIXES)})"
            )
            raise TransRenderError(f"{self.path} contains no masks {expected}")
        return {name: self._select_mask(name, files) if files[1:] else files[0] for name, files in matches.items()}

    def group_masks(self, prefer: Sequence[str] = ()) -> dict[str, list[Path]]:
        """Return all mask files of each case, without the auxiliary files of a prediction, in whichever format."""
        images = (path for path in map(self.path.joinpath, self._list_auxiliary_files()) if get_image_stem(path.name))
        auxiliary = set(map(_remove_image_suffixes, images))
        matches: dict[str, list[Path]] = defaultdict(list)
        if self._tree:
            files = [file for file in self._tree.files if _remove_image_suffixes(file.path) not in auxiliary]
            matches |= {name: [mask.path for mask in masks] for name, masks in find_masks(files, prefer).items()}
        for path in sorted(self.path.glob("*")):
            name = "" if _remove_image_suffixes(path) in auxiliary else self._get_case_name(path)
            if name and (not self._tree or self.read_provenance(name)):
                matches[name].append(path)
        return dict(matches)

    def describe_ignored_files(self, used: Iterable[Path] = ()) -> list[str]:
        """Return a warning, if needed, on the paths that are not masks, `used`, or outputs of a known command."""
        if self._tree:
            return []
        known = [*filter(self._is_known, self.path.iterdir()), *map(self.path.joinpath, self._list_auxiliary_files())]
        ignored = list_unused_paths(self.path, [*used, *known])
        return (
            [f"ignored in {self.path}, as not in a supported mask format: {format_file_names(ignored)}"]
            if ignored
            else []
        )

    @property
    def cases(self) -> list[str]:
        """The names of all cases that were ever predicted into the directory."""
        return sorted(file.stem for file in self.metadata_directory.glob("cases/[!.]*.json"))

    def read_provenance(self, name: str) -> list[MaskProvenance]:
        """Return a record for each file format in which the case `name` was predicted, newest first."""
        if not (file := self.metadata_directory / "cases" / f"{name}.json").exists():
            return []
        try:
            records = migrate_provenance(read_json(file), self.metadata_directory)
            return list(map(MaskProvenance.model_validate, records))
        except (ValidationError, KeyError, TypeError):
            raise TransRenderError(f"{file} is damaged. Delete it, and predict that case again.") from None

    @staticmethod
    def find_provenance(mask: Path) -> MaskProvenance | None:
        """Return the record of the prediction that `mask` derives from, with `edited` set if its voxels differ."""
        mask, _ = split_selector(mask)
        directory = MaskDirectory(mask.parent)
        name = directory._get_case_name(mask) or mask.stem
        if not directory.read_provenance(name) and (file := BidsFile.from_path(mask)) and file.root:
            directory, name = MaskDirectory(file.root), file.case
        first = None
        for record in directory._iter_candidate_records(name, mask):
            if directory._is_unedited(mask, record):
                return record
            first = first or record
        return first and first.model_copy(update={"edited": True, "accepted": False})

    @staticmethod
    def is_unreviewed(mask: Path) -> bool:
        """Return whether `mask` is a prediction that was neither edited nor accepted, and so is not ground truth."""
        if record := MaskDirectory.find_provenance(mask):
            return not record.reviewed
        file, _ = split_selector(mask)
        return not get_image_stem(file.name) and is_automatic_segmentation(file)

    def accept_masks(self, names: Sequence[str], accepted: bool = True) -> list[str]:
        """Set `accepted` on the cases' predictions. Return the names skipped because they are edited or unmanaged."""
        if unknown := set(names) - (masks := self.list_masks()).keys():
            missing, available = format_case_list(unknown), format_case_list(masks)
            raise TransRenderError(f"{self.path} has no mask of {missing}. It has {available}.")
        groups, skipped = self.group_masks(), []
        with self.lock():
            for name in dict.fromkeys(names):
                self._add_voxel_digests(name)
                if not (selected := self.find_provenance(masks[name])) or selected.edited:
                    skipped.append(name)
                    continue
                for file in groups[name]:
                    if (record := self.find_provenance(file)) and not record.edited:
                        self._set_accepted(name, file, record, accepted)
        return skipped

    def find_protected_files(self, name: str, files: Sequence[str]) -> list[str]:
        """Return the existing `files` of the case `name` that are edited, accepted or written by another program."""
        manifests = self._list_replaceable_files(name, files)
        return [file for file in self.filter_existing(files) if not any(self.is_unmodified(file, m) for m in manifests)]

    def check_replaceable(self, name: str, files: Sequence[str], replacement: MaskProvenance) -> None:
        """Raise `TransRenderError` if one of `files` is protected, or is the mask of a scan at another path."""
        protected = self.find_protected_files(name, files)
        for file, record in self._find_mask_records(name, files).items():
            changed_in_place = record.source[0] and record.source[0] == replacement.source[0] and not protected
            is_same_case = record.matches_scans(replacement.scans) or changed_in_place
            if not is_same_case:
                raise TransRenderError(
                    f"{self.path / file} is the mask of another scan. Choose another output, such as "
                    "-o NAME.nii.gz, or pass --overwrite"
                )
        if protected:
            raise TransRenderError(self.format_overwrite_error(protected))

    def format_overwrite_error(self, protected: Sequence[str]) -> str:
        """Return the error message for a run that would overwrite the `protected` files."""
        more, subject = (f" and {len(protected) - 1} more", "they were") if protected[1:] else ("", "it was")
        return (
            f"Cannot overwrite {self.path / protected[0]}{more}: {subject} edited, accepted or written by another "
            "program. Pass --refresh to keep such files and update the others, pass --overwrite to move them to "
            "replaced/, or choose another output."
        )

    def commit_files(
        self, name: str, staged: Path, targets: Sequence[str], record: MaskProvenance, overwrite: bool
    ) -> MaskProvenance:
        """Replace a case's `targets` with the files in `staged`, and return `record` with their digests.

        The first target is the mask, which is moved last. Without `overwrite`, `check_replaceable` must pass.
        """
        names = [path.relative_to(staged).as_posix() for path in staged.rglob("*") if path.is_file()]
        names.sort(key=lambda file: file != targets[0])
        record = record.model_copy(update={"voxels": VoxelDigest.from_path(staged / targets[0])})
        record.write_header(staged / targets[0])
        record = record.model_copy(update={"files": {file: compute_file_digest(staged / file) for file in names}})
        with self.lock():
            if not overwrite:  # during a long run, the user may have corrected a mask, or another run written one
                self.check_replaceable(name, targets, record)
            previous, managed = self.read_provenance(name), self._list_replaceable_files(name, targets, record)
            self._write_provenance(name, [record, *previous])  # every file has a record even if the run is killed
            replaced = [old for old in previous if old.mask in targets]
            stale = [*targets, *(file for old in replaced for file in old.files)]
            self._replace_files(staged, names[::-1], stale, managed)
            self._write_provenance(name, [record, *(old for old in previous if old not in replaced)])
        return record

    def record_overlap(
        self, model: ModelIdentity, training_cases: TrainingCaseIndex, cases: Sequence[Case], dataset: str = ""
    ) -> None:
        """Store in the provenance of each of `cases` that `model` predicted whether it overlaps `training_cases`."""
        with self.lock():
            records = {case.name: self.read_provenance(case.name) for case in cases}
            fingerprints = [
                CaseFingerprint.from_case(case, dataset, record.scans)
                for case in cases
                for record in records[case.name]
                if record.model.id == model.id
            ]
            overlap = training_cases.match_fingerprints(fingerprints)
            statuses = dict.fromkeys(overlap.suspect, SUSPECT) | overlap.seen
            for name in {fingerprint.name for fingerprint in fingerprints}:
                update = {"seen": statuses.get(name, UNSEEN)}
                updated = [old.model_copy(update=update) if old.model.id == model.id else old for old in records[name]]
                self._write_provenance(name, updated)
                for record in updated:
                    header = MaskProvenance.from_header(mask := self.path / record.mask)
                    is_outdated = header and header.is_same_prediction(record) and header.seen != record.seen
                    if header and is_outdated and self._is_unedited(mask, record):
                        header.model_copy(update={"seen": record.seen}).write_header(mask)

    def write_nnunet_files(self, contents: Mapping[str, Any]) -> None:
        """Write the JSON files that nnU-Net's commands expect beside the masks. `contents` is keyed by file name."""
        with self.stage_files() as staged, self.lock():
            for name, content in contents.items():
                write_json(staged / name, content)
            managed = dict.fromkeys(contents if self.manages_nnunet_files else ())
            self._replace_files(staged, list(contents), [], [managed])
            (self.metadata_directory / "claimed").touch()

    @property
    def manages_nnunet_files(self) -> bool:
        """Whether `write_nnunet_files` has run in this directory."""
        return (self.metadata_directory / "claimed").exists()

    def remove_stale_files(self) -> None:
        """Delete a killed run's partial records, and upgrade the records of earlier releases."""
        with self.lock():
            remove_staged_files(self.metadata_directory / "cases", "*.json")
        for model_id, stored in consume_legacy_models(self.metadata_directory):
            index = TrainingCaseIndex(list(map(CaseFingerprint.model_validate, stored)))
            self.record_overlap(ModelIdentity(id=model_id, name="", folds=()), index, list(map(Case, self.cases)))
        with self.lock():
            for name in self.cases:
                self._add_voxel_digests(name)

    @cached_property
    def _tree(self) -> BidsTree | None:
        return BidsTree.open(self.path)

    def _get_case_name(self, file: Path) -> str:
        """Return the stem of `file`, without a second suffix that a viewer kept from the name of a mask beside it."""
        inner = get_image_stem(stem := get_image_stem(file.name))
        return inner if inner and (file.with_name(stem).exists() or self.read_provenance(inner)) else stem

    def _iter_candidate_records(self, name: str, mask: Path) -> Iterator[MaskProvenance]:
        """Yield the record in the header of `mask`, the stored ones of case `name`, and those in its other files."""
        relative_path = Path(os.path.relpath(mask, self.path)).as_posix()
        stored = sorted(self.read_provenance(name), key=lambda record: record.mask != relative_path)
        if header := MaskProvenance.from_header(mask):
            record = next(filter(header.is_same_prediction, stored), header)
            yield record.model_copy(update={"accepted": header.accepted})
        yield from stored
        siblings = [mask.with_name(name + suffix) for suffix in WRITABLE_SUFFIXES]
        if (file := BidsFile.from_path(mask)) and file.root:
            others = filter(None, map(BidsFile.from_path, sorted(mask.parent.glob("*"))))
            siblings += [other.path for other in others if other.case == file.case]
        yield from filter(None, (MaskProvenance.from_header(path) for path in siblings if path != mask))

    def _is_unedited(self, mask: Path, record: MaskProvenance) -> bool:
        """Return whether `mask` has the voxels that `record` predicted."""
        if mask.is_file() and compute_file_digest(mask) == record.mask_digest:
            return True
        predicted = self._find_predicted_voxels(record, mask)
        return bool(predicted and predicted.matches(VoxelDigest.from_path(mask)))

    def _find_predicted_voxels(self, record: MaskProvenance, *copies: Path) -> VoxelDigest | None:
        """Return `record.voxels`. If it has none, compute them from its mask or one of `copies` that is unedited."""
        files = dict.fromkeys([self.path / record.mask, *copies])
        unedited = (file for file in files if matches_legacy_digest(file, record.mask, record.mask_digest))
        return record.voxels or next(map(VoxelDigest.from_path, unedited), None)

    def _add_voxel_digests(self, name: str) -> None:
        """Complete the records of case `name` that have only file digests."""
        records = self.read_provenance(name)
        updated = [record.model_copy(update={"voxels": self._find_predicted_voxels(record)}) for record in records]
        if updated != records:
            self._write_provenance(name, updated)

    def _set_accepted(self, name: str, mask: Path, record: MaskProvenance, accepted: bool) -> None:
        """Store `accepted` in the header of the unedited `mask`, and in its stored `record` if there is one."""
        updated = record.model_copy(update={"accepted": accepted, "voxels": self._find_predicted_voxels(record, mask)})
        updated.write_header(mask)
        if stored := self.read_provenance(name):
            self._write_provenance(name, [updated if old.files == record.files else old for old in stored])

    def _find_mask_records(self, name: str, files: Sequence[str]) -> dict[str, MaskProvenance]:
        """Return the provenance of the existing masks among the `files` of case `name`."""
        recorded = {record.mask for record in self.read_provenance(name)}
        masks = (file for file in self.filter_existing(files) if file in recorded or get_image_stem(Path(file).name))
        return {file: record for file in masks if (record := self.find_provenance(self.path / file))}

    def _list_replaceable_files(
        self, name: str, files: Sequence[str], replacement: MaskProvenance | None = None
    ) -> list[Manifest]:
        """Return the unreviewed masks among `files`, and the auxiliary files of the case's unreviewed predictions.

        With a `replacement`, return only those that were predicted from its scans.
        """
        masks = (({file: None}, record) for file, record in self._find_mask_records(name, files).items())
        auxiliary = ((dict(list(record.files.items())[1:]), record) for record in self.read_provenance(name))
        pairs: Iterable[tuple[Manifest, MaskProvenance]] = chain(masks, auxiliary)
        return [
            manifest
            for manifest, record in pairs
            if not record.reviewed and (not replacement or record.matches_scans(replacement.scans))
        ]

    def _list_auxiliary_files(self) -> set[str]:
        """Return the relative paths of a report's files, and of the files written with each mask."""
        reports = read_json(index).values() if (index := self.path / REPORT_INDEX).exists() else ()
        sidecars = (list(record.files)[1:] for name in self.cases for record in self.read_provenance(name))
        return {file for files in (*reports, *sidecars) for file in files}

    def _is_known(self, path: Path) -> bool:
        """Return whether `path` is an image, an output of nnU-Net, or a directory that this package writes."""
        if path.is_dir():
            return path.name in (self.backup_directory.parent.name, *_AUXILIARY_DIRECTORIES) or os.path.lexists(
                path / REPORT_INDEX
            )
        return bool(get_image_stem(path.name)) or path.suffix in _NNUNET_SUFFIXES

    def _select_mask(self, name: str, files: list[Path]) -> Path:
        """Return the corrected file of a case, else the accepted one, else the first. Raise if that is ambiguous."""
        records = {file: self.find_provenance(file) for file in files}
        corrections = [file for file, record in records.items() if not record or record.edited]
        accepted = [file for file, record in records.items() if record and record.accepted]
        predictions = {(record.model.id, record.scans) for record in records.values() if record}
        if self._tree and len(candidates := list(filter(None, map(BidsFile.from_path, corrections)))) > 1:
            raise TransRenderError(f"{format_ambiguity(candidates, f'the mask of {name}')}.")
        if len(corrections) > 1 or (not corrections and not accepted and len(predictions) > 1):
            raise TransRenderError(f"{self.path} contains case {name} twice: {files[0].name} and {files[1].name}")
        return (corrections or accepted or files)[0]

    def _write_provenance(self, name: str, records: Sequence[MaskProvenance]) -> None:
        (directory := self.metadata_directory / "cases").mkdir(parents=True, exist_ok=True)
        write_json(directory / f"{name}.json", [record.model_dump(mode="json") for record in records])


def _remove_image_suffixes(path: Path) -> Path:
    while stem := get_image_stem(path.name):
        path = path.with_name(stem)
    return path
