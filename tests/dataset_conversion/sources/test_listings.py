"""Discovery on the real file names of four releases."""

from pathlib import Path

import pytest

from dataset_conversion.sources import arc, atlas, soop


@pytest.mark.parametrize(
    ("source", "listing", "release", "case_count", "labelled_count", "site_count"),
    [
        (atlas, "atlas-r2.1-raw.txt", "ATLAS R2.1 raw", 955, 955, 33),
        (atlas, "atlas-r3.0-raw.txt", "ATLAS R3.0 raw", 1453, 1453, 55),
        (soop, "soop-ds004889.txt", "SOOP", 1715, 1456, 1),
        (arc, "arc-ds004884.txt", "ARC", 228, 228, 1),
    ],
)
def test_every_published_case_is_found_with_all_files(
    real_data, source, listing, release, case_count, labelled_count, site_count
):
    collection = source.find_cases([Path(line) for line in (real_data / "listings" / listing).read_text().splitlines()])

    assert collection.release == release
    assert (
        len(collection.cases)
        == len({case.subject for case in collection.cases})
        == collection.published_case_count
        == case_count
    )
    assert sum(bool(case.masks) for case in collection.cases) == labelled_count
    assert len({case.site for case in collection.cases}) == site_count
    for case in collection.cases:
        assert [len(case.images[channel.name]) for channel in collection.channels] == [1] * len(collection.channels)
        assert len(case.masks) <= 1 or case.merge_masks
