"""Fingerprints of a model's training cases, and their comparison with other cases to detect data leakage.

Scans and masks are stored as digests. Names and subjects are stored as pseudonyms under a secret key, which stays in
nnUNet_results, so that no ID can be read or guessed from a model.
"""

import hmac
import secrets
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from nnunetv2_transrender.data.cases import Case, format_case_list
from nnunetv2_transrender.data.dataset import Dataset
from nnunetv2_transrender.folders import get_nnunet_directory
from nnunetv2_transrender.imaging.signatures import MAX_PATIENTS_PER_SCAN, group_by_shared_keys, group_duplicates
from nnunetv2_transrender.migrations.records import hash_patient_keys
from nnunetv2_transrender.utils.files import write_text
from nnunetv2_transrender.utils.parallel import map_cases

KEYS_DIRECTORY = ".transrender_keys"
OVERLAP_REASONS = {
    "case": "by name",
    "scan": "by the scan",
    "mask": "by the reference mask",
    "group": "by another scan of the patient",
    "tuning": "as used for tuning",
}

SecretKeys = Mapping[str, str]  # by key ID, which is the file name


class CaseFingerprint(BaseModel):
    """The identifiers and content digests of a case. Unknown fields are empty."""

    model_config = ConfigDict(frozen=True)

    name: str
    patient: tuple[str, ...]
    key: str = ""  # the ID of the secret key of `name` and `patient`, if they are pseudonymized
    dataset: str = ""
    scans: tuple[str, ...] = ()
    mask: str = ""

    @classmethod
    def from_case(cls, case: Case, dataset: str = "", scans: Sequence[str] = (), mask: str = "") -> "CaseFingerprint":
        """Build a plain fingerprint from the signatures `scans` and the digest `mask`, without reading any file."""
        patient = hash_patient_keys(case.patient_keys)
        return cls(name=case.name, patient=patient, dataset=dataset, scans=tuple(scans), mask=mask)

    def pseudonymize(self, key_id: str, keys: SecretKeys) -> "CaseFingerprint":
        """Replace `name` and `patient` with their HMACs, unless that is already done or `key_id` is empty."""
        if self.key or not key_id:
            return self
        name, *patient = (
            hmac.digest(keys[key_id].encode(), text.encode(errors="replace"), "sha256").hex()[:16]
            for text in (self.name, *self.patient)
        )
        return self.model_copy(update={"key": key_id, "name": name, "patient": tuple(patient)})


@dataclass(frozen=True)
class Overlap:
    """The queried cases that were, or may have been, used to train or tune a model."""

    seen: dict[str, str]  # a key of `OVERLAP_REASONS`, by case name
    suspect: list[str]  # cases that share only a name or subject with a training case
    has_keys: bool = True  # without its secret keys, a model can match content only

    def format_warning(self, excluded: Collection[str] = ()) -> str:
        """Return a warning on the suspects that are not `excluded`, else on a missing key, else an empty string."""
        if suspect := set(self.suspect).difference(excluded):
            return (
                f"suspect, as a training case has the same name or subject: {format_case_list(suspect)}. "
                "If they are the same patients, the scores are inflated"
            )
        if self.has_keys:
            return ""
        return f"names and subjects could not be compared, as the model's key is not in nnUNet_results/{KEYS_DIRECTORY}"


@dataclass(frozen=True)
class TrainingCaseIndex:
    """The fingerprints of the cases used to train a model and, if its tuning is applied, to tune it."""

    trained: Sequence[CaseFingerprint] = ()
    tuned: Sequence[CaseFingerprint] = ()
    keys: SecretKeys = field(default_factory=dict, repr=False)

    def match_fingerprints(self, queries: Sequence[CaseFingerprint]) -> Overlap:
        """Return the overlap with `queries`, which are plain fingerprints from one dataset."""
        seen, suspect = self._compare_fingerprints(self.trained, queries)
        tuning_seen, tuning_suspect = self._compare_fingerprints(self.tuned, queries)
        has_keys = all(case.key in self.keys for case in self.trained if case.key)
        seen = dict.fromkeys(tuning_seen, "tuning") | seen
        return Overlap(seen, sorted((suspect | tuning_suspect) - seen.keys()), has_keys)

    def match_cases(
        self,
        dataset: Dataset,
        names: Iterable[str],
        signatures: Mapping[str, Sequence[str]] = {},
        workers: int | None = None,
    ) -> Overlap:
        """Return the overlap with the cases `names`. Their files are read only if the index has content digests."""
        if any(case.scans or case.mask for case in self.trained):
            return self.match_fingerprints(compute_fingerprints(dataset, names, signatures, workers))
        cases = dataset.select_cases(names)
        return self.match_fingerprints([CaseFingerprint.from_case(case, dataset.name) for case in cases])

    def find_split_leakage(self, dataset: Dataset, training: Iterable[str], validation: Collection[str]) -> list[str]:
        """Return the `validation` cases that match the index but not `training`, which shows a changed split."""
        if not (seen := self.match_cases(dataset, validation).seen):
            return []
        expected = TrainingCaseIndex(compute_fingerprints(dataset, training)).match_cases(dataset, validation).seen
        return sorted(seen.keys() - expected.keys())

    def _compare_fingerprints(
        self, known: Sequence[CaseFingerprint], queries: Sequence[CaseFingerprint]
    ) -> tuple[dict[str, str], set[str]]:
        """Return the reason for each query that matches `known`, and the names of the suspects.

        Unrelated datasets reuse names, so names count only if matching content or the dataset's name confirms them.
        """
        if not known:
            return {}, set()
        cases = [*known, *queries]
        scan_ids = dict(zip(cases, group_duplicates([case.scans for case in cases], [()] * len(cases)), strict=True))
        # A mask that many scans share was generated by a program, and identifies no patient.
        distinct = {(case.mask, scan_ids[case] if case.scans else case.name) for case in known}
        mask_counts = Counter(mask for mask, _ in distinct)
        seen = {
            case.name: "mask" for case in queries if case.mask and 0 < mask_counts[case.mask] <= MAX_PATIENTS_PER_SCAN
        }
        seen |= {case.name: "scan" for case in queries if case.scans and scan_ids[case] < len(known)}

        cohorts: dict[tuple[str, str], list[CaseFingerprint]] = defaultdict(list)
        for case in known:
            if not case.key or case.key in self.keys:
                cohorts[case.dataset, case.key].append(case)
        suspect: set[str] = set()
        for (dataset, key_id), cohort in cohorts.items():
            names, patients = {case.name: case for case in cohort}, {key for case in cohort for key in case.patient}
            aliases = {case: case.pseudonymize(key_id, self.keys) for case in queries}
            same_name = {case: names[alias.name] for case, alias in aliases.items() if alias.name in names}
            related = [case for case, alias in aliases.items() if patients.intersection(alias.patient)]
            confirmed = any(scan_ids[a] == scan_ids[b] or (a.mask and a.mask == b.mask) for a, b in same_name.items())
            contradicted = any(a.scans and b.scans for a, b in same_name.items())
            if confirmed or (dataset and not contradicted and any(case.dataset == dataset for case in queries)):
                seen = {case.name: "case" if case in same_name else "group" for case in related} | seen
            else:
                suspect.update(case.name for case in related)

        patient_ids = dict(zip(queries, group_by_shared_keys([case.patient for case in queries]), strict=True))
        seen_ids = {patient for case, patient in patient_ids.items() if case.name in seen}
        return {case.name: "group" for case, patient in patient_ids.items() if patient in seen_ids} | seen, suspect


def compute_fingerprints(
    dataset: Dataset, names: Iterable[str], signatures: Mapping[str, Sequence[str]] = {}, workers: int | None = None
) -> list[CaseFingerprint]:
    """Return plain fingerprints of the cases `names`. The scans of cases in `signatures` are not read."""

    def compute_fingerprint(case: Case) -> CaseFingerprint:
        scans = signatures.get(case.name) or dataset.get_signatures(case)
        return CaseFingerprint.from_case(case, dataset_name, scans, dataset.get_mask_digest(case))

    dataset_name = dataset.name
    return map_cases(compute_fingerprint, dataset.select_cases(names), "Checking", workers)


def read_secret_keys(model_directory: Path) -> dict[str, str]:
    """Return the keys in `nnUNet_results`, and in the results directory that contains `model_directory`."""
    roots = filter(None, (get_nnunet_directory("results"), model_directory.absolute().parent.parent))
    return {file.name: file.read_text() for root in roots for file in sorted(root.glob(f"{KEYS_DIRECTORY}/[!.]*"))}


def pseudonymize_fingerprints(cases: Iterable[CaseFingerprint], model_directory: Path) -> tuple[CaseFingerprint, ...]:
    """Pseudonymize and deduplicate `cases`, creating a key if none exists. Concurrent folds may safely create two."""
    if not (keys := read_secret_keys(model_directory)):
        (directory := model_directory.absolute().parent.parent / KEYS_DIRECTORY).mkdir(exist_ok=True)
        write_text(directory / secrets.token_hex(4), secrets.token_hex(32))
        keys = read_secret_keys(model_directory)
    return tuple(dict.fromkeys(case.pseudonymize(min(keys), keys) for case in cases))
