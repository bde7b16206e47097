"""File names, sidecars and dataset description of predicted masks in a BIDS derivative."""

import os
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nnunetv2_transrender.data.bids_file import DIFFUSION, SUBJECT_PATTERN, BidsFile
from nnunetv2_transrender.data.bids_tree import DESCRIPTION_FILE, RAW_LINK, BidsTree
from nnunetv2_transrender.data.cases import Case
from nnunetv2_transrender.data.labels import Labels
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.nnunet_compat import PROPERTIES_SUFFIX
from nnunetv2_transrender.outputs.mask_directory import MaskProvenance
from nnunetv2_transrender.utils.files import read_json, write_json, write_text

PROGRAM = "nnunetv2-transrender"
BIDS_VERSION = "1.10.0"
_IGNORED_PATHS = ("dataset.json", "plans.json", "*.npz", f"*{PROPERTIES_SUFFIX}", "report", "report_part_*", "replaced")
_README = f"""Lesion masks that {PROGRAM} predicted. They are not for clinical use.

Each mask's sidecar names the model and the scans from which it was predicted. A mask may have been corrected since;
`transrender report` lists which were.

nnUNetv2_apply_postprocessing cannot read BIDS directories. The masks already have the model's tuned size filter.
"""


@dataclass(frozen=True)
class BidsDerivative:
    """A derivative dataset in `directory`, for the scans of the BIDS tree whose root is `source`."""

    directory: Path
    source: Path
    labels: Labels

    def check_location(self) -> None:
        """Raise `TransRenderError` if `directory` is inside a subject's directory, or is another BIDS dataset."""
        if any(SUBJECT_PATTERN.fullmatch(part) for part in self._relative_to_source(self.directory).parts) or (
            ((self.directory / DESCRIPTION_FILE).exists() or BidsTree.open(self.directory)) and not self._is_managed()
        ):
            raise TransRenderError(
                f"{self.directory} is part of another BIDS dataset. Choose a separate directory for the masks, such as "
                f"{self.source / 'derivatives' / 'transrender'}."
            )

    def write_dataset_files(self) -> None:
        """Write the dataset description, README and .bidsignore. Keep existing ones, which the user may have edited."""
        description = {
            "Name": "Predicted lesion masks",
            "BIDSVersion": BIDS_VERSION,
            "DatasetType": "derivative",
            "GeneratedBy": [{"Name": PROGRAM, "Version": version(PROGRAM)}],
            "DatasetLinks": {RAW_LINK: self._get_source_link()},
        }
        if not (self.directory / DESCRIPTION_FILE).exists():
            write_json(self.directory / DESCRIPTION_FILE, description)
        for name, text in (("README", _README), (".bidsignore", "".join(f"/{name}\n" for name in _IGNORED_PATHS))):
            if not (self.directory / name).exists():
                write_text(self.directory / name, text)

    def get_mask_stem(self, case: Case) -> str:
        """Return the lesion mask's path relative to `directory`, without the file extension."""
        suffix = "label-lesion_mask" if len(self.labels.segment_names) == 1 else "desc-lesion_dseg"
        return self._build_stem(case, suffix)

    def get_brain_mask_stem(self, case: Case) -> str:
        """Return the brain mask's path relative to `directory`, without the file extension."""
        return self._build_stem(case, "desc-brain_mask")

    def write_sidecars(self, staged: Path, case: Case, provenance: MaskProvenance, has_brain: bool) -> None:
        """Write into `staged` the JSON sidecars of the case's masks, and a TSV of labels if there are several."""
        sources = [f"bids:{RAW_LINK}:{self._relative_to_source(file).as_posix()}" for file in dict.fromkeys(case.files)]
        common = {"Sources": sources, "SpatialReference": sources[0]}
        lesion: dict[str, Any] = {
            "Description": f"Lesions as predicted by {provenance.model}.",
            "ModelID": provenance.model.id,
            "Flags": list(provenance.flags),
            "Disagreement": provenance.disagreement,
        }
        if len(names := self.labels.segment_names) == 1:
            lesion["Type"] = "Lesion"
        else:
            rows = (f"{value}\t{' '.join(name.split())}\n" for value, name in names.items())
            write_text(staged / f"{self.get_mask_stem(case)}.tsv", "".join(["index\tname\n", *rows]))
        write_json(staged / f"{self.get_mask_stem(case)}.json", lesion | common)
        if has_brain:
            brain = {"Description": "The mask that removed the skull before the prediction.", "Type": "Brain"}
            write_json(staged / f"{self.get_brain_mask_stem(case)}.json", brain | common)

    def _build_stem(self, case: Case, suffix: str) -> str:
        """Return a relative path with the entities of the first channel, whose grid the mask shares, and `suffix`."""
        if not (scan := next(filter(None, map(BidsFile.from_path, case.files)), None)):
            return f"{case.name}_{suffix}"  # of a case that fails, so never written
        if scan.modality in DIFFUSION:
            datatype, entities = "dwi", scan.get_entities("acq", "rec", "dir", "run", "space")
        else:
            datatype, entities = "anat", scan.get_entities("acq", "ce", "rec", "run", "echo", "space")
        return "/".join(
            [*filter(None, (scan.subject, scan.session)), datatype, "_".join([scan.case, *entities, suffix])]
        )

    def _relative_to_source(self, path: Path) -> Path:
        """Return `path` relative to `source`, or `Path()` if it is outside."""
        # Try the unresolved path first: DataLad's files are symlinks into its object store.
        for candidate in (Path(os.path.abspath(path)), path.resolve()):  # noqa: PTH100
            for source in (self.source, self.source.resolve()):
                if candidate.is_relative_to(source):
                    return candidate.relative_to(source)
        return Path()

    def _get_source_link(self) -> str:
        """Return the path from `directory` to `source`, which is absolute if they are on different Windows drives."""
        with suppress(ValueError):
            return Path(os.path.relpath(self.source.resolve(), self.directory.resolve())).as_posix()
        return str(self.source.resolve())

    def _is_managed(self) -> bool:
        """Return whether the dataset description names this package as its generator."""
        with suppress(FileNotFoundError, LookupError, TypeError):
            return read_json(self.directory / DESCRIPTION_FILE)["GeneratedBy"][0]["Name"] == PROGRAM
        return False
