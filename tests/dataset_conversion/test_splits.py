from collections import Counter

import numpy as np
import pytest

from dataset_conversion.collection import SourceCase
from dataset_conversion.splits import SplitOptions, group_converted_cases, make_split
from nnunetv2_transrender.imaging.signatures import compute_scan_signature
from tests.support.converter import make_converted_case
from tests.support.duplicate_scans import make_duplicate_scan, make_registered_scan
from tests.support.release_layouts import write_source_table
from tests.support.synthetic_scans import make_lesion_block, make_noise_scan


def make_random_cohort(rng, case_count, site_count, scan_count):
    """Return one case per subject, with log-normal lesion volumes. Cases beyond `scan_count` reuse a scan."""
    site_indices = rng.choice(site_count, case_count, p=rng.dirichlet(np.ones(site_count)))
    return [
        make_converted_case(
            SourceCase(f"case{index}", f"subject{index}", f"site{site_indices[index]}"),
            rng.lognormal(1, 2),
            [
                compute_scan_signature(
                    make_noise_scan(index if index < scan_count else rng.integers(scan_count), (16, 16, 16))
                )
            ],
        )
        for index in range(case_count)
    ]


def make_cohort_with_duplicates(rng):
    """Return cases and the true patient of each. Some cohorts have a second channel that all cases share."""
    prior = [compute_scan_signature(make_registered_scan(rng))] * int(rng.integers(2))
    cases, patient_by_case = [], {}
    for patient in range(1, rng.integers(5, 20)):
        visits = [make_registered_scan(rng) for _ in range(rng.choice([1, 1, 2, 3]))]
        if rng.random() < 0.5:
            names = [(f"sub-{patient}_ses-{visit}", f"visit {patient} {visit}") for visit in range(len(visits))]
        else:
            names = [(f"c{patient}v{visit}", f"{patient:0{visit + 1}d}") for visit in range(len(visits))]
        for duplicate in range(rng.choice([0, 0, 1, 2])):
            visits.append(make_duplicate_scan(visits[rng.integers(len(names) - duplicate)], rng))
            names.append((f"twin{patient}.{duplicate}", f"stranger{patient}.{duplicate}"))
        for voxels, (name, subject) in zip(visits, names, strict=True):
            case = SourceCase(name, subject, f"site{rng.integers(3)}")
            cases.append(make_converted_case(case, rng.lognormal(1, 2), [compute_scan_signature(voxels), *prior]))
            patient_by_case[name] = patient
    return [cases[index] for index in rng.permutation(len(cases))], patient_by_case


def test_command_writes_seeded_folds_and_test_set(source, convert):
    cases = {
        f"c{n:02d}": {"mask": make_lesion_block(n % 9), "subject": f"p{n}", "site": "ABC"[n % 3]} for n in range(18)
    }
    cases["later"] = {"subject": "P0", "site": "A"}
    cases["copy"] = {
        "image": 2 * make_noise_scan("c01")[1:].astype(np.int16),
        "mask": make_lesion_block()[1:],
        "subject": "another",
        "site": "B",
    }
    path = write_source_table(source, cases)

    dataset = convert("table", path, "--test-share", 0.2)
    reseeded = convert("table", path, "--test-share", 0.2, "--seed", 1, dataset_id=2)
    by_site = convert("table", path, "--folds-by-site", dataset_id=3)

    partitions = {case: (row["set"], row["fold"]) for case, row in dataset.load_rows().items()}
    assert partitions["later"] == partitions["c00"] and partitions["copy"] == partitions["c01"]
    assert "kept together: c01, copy" in dataset.stdout
    test = [case for case in partitions if partitions[case] == ("test", "")]
    assert len(test) == 4
    assert dataset.list_images("labelsTs") == [f"{case}.nii.gz" for case in test]
    assert dataset.list_images("imagesTs") == [f"{case}_0000.nii.gz" for case in test]
    folds = dataset.load_json("splits_final.json")
    assert len(folds) == 5
    for number, fold in enumerate(folds):
        assert fold["val"] == [case for case in partitions if partitions[case] == ("train", str(number))]
        assert sorted(fold["train"] + fold["val"] + test) == sorted(cases)
    assert reseeded.load_json("splits_final.json") != folds
    held_out = [{cases[case]["site"] for case in fold["val"]} for fold in by_site.load_json("splits_final.json")]
    assert sorted(map(sorted, held_out)) == [["A"], ["B"], ["C"]]


def test_folds_by_site_requires_a_site_for_each_case(source, convert_expecting_error):
    assert "b has none" in convert_expecting_error(
        "table", write_source_table(source, {"a": {"site": "A"}, "b": {}}), "--folds-by-site"
    )


@pytest.mark.parametrize("seed", range(40))
def test_no_patient_spans_two_partitions(seed):
    rng = np.random.default_rng(seed)
    cases, patient_by_case = make_cohort_with_duplicates(rng)
    options = SplitOptions(test_fraction=rng.choice([0, 0.01, 0.17]), seed=seed)

    patients = group_converted_cases(cases)
    split = make_split(patients, options)

    assert len(patients) == len(set(patient_by_case.values())), "different patients stay apart"
    assert split == make_split(patients, options)
    assert bool(split.test) == bool(options.test_fraction) and all(split.folds)
    assert len(split.folds) == min(5, sum(patient[0].case.name not in split.test for patient in patients))
    partitions = [split.test, *split.folds]
    assert sorted(name for partition in partitions for name in partition) == sorted(patient_by_case)
    assert sum(len({patient_by_case[name] for name in partition}) for partition in partitions) == len(patients)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_partitions_are_balanced_by_size_site_and_lesion_volume(seed):
    cases = {item.case.name: item for item in make_random_cohort(np.random.default_rng(seed), 660, 33, 660)}

    split = make_split(group_converted_cases(list(cases.values())), SplitOptions(test_fraction=1 / 6, seed=seed))

    sites = Counter(item.case.site for item in cases.values())
    quartiles = np.quantile([item.lesion_ml for item in cases.values()], [0.25, 0.5, 0.75])
    for partition in (split.test, *split.folds):
        assert len(partition) == 110
        site_counts = Counter(cases[name].case.site for name in partition)
        assert max(abs(site_counts[site] - count / 6) for site, count in sites.items()) < 2.5
        per_quartile = np.bincount(np.searchsorted(quartiles, [cases[name].lesion_ml for name in partition]))
        assert np.abs(per_quartile - 27.5).max() < 3


def test_sites_that_share_a_scan_share_a_fold():
    cases = make_random_cohort(np.random.default_rng(0), 200, 12, 197)

    split = make_split(group_converted_cases(cases), SplitOptions(by_site=True))

    fold_by_case = {name: index for index, fold in enumerate(split.folds) for name in fold}
    assert len(split.folds) == 5
    for key in (lambda item: item.case.site, lambda item: item.signatures[0]):
        assert len({(key(item), fold_by_case[item.case.name]) for item in cases}) == len(set(map(key, cases)))
