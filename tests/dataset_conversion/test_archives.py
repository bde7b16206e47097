import base64
import io
import shlex
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from dataset_conversion.source_files import SourceTree
from dataset_conversion.sources import isles2022
from tests.support.release_layouts import list_isles_paths, write_atlas_r2
from tests.support.synthetic_scans import save_named_scans, truncate_file


def test_tar_and_directory_give_identical_datasets(source, tmp_path, convert):
    first, second = sorted(write_atlas_r2(source).rglob("*mask.nii.gz"))
    second.unlink()
    second.hardlink_to(first)

    from_directory = convert("atlas", source)
    from_tar = convert("atlas", shutil.make_archive(tmp_path / "atlas", "gztar", source), dataset_id=2)

    for name in ("imagesTr/sub-r001s001_0000.nii.gz", "labelsTr/sub-r001s002.nii.gz", "splits_final.json"):
        assert (from_tar.directory / name).read_bytes() == (from_directory.directory / name).read_bytes()
    assert sorted(from_tar.directory.parent.iterdir()) == [from_directory.directory, from_tar.directory]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_only_requested_members_are_extracted(source, tmp_path, kind):
    save_named_scans(source, list_isles_paths(1))
    for name in ("video.bin", "template.nii", "older.zip", list_isles_paths(1)[2]):
        (source / name).write_bytes(bytes(5_000_000))
    tree = SourceTree(Path(shutil.make_archive(tmp_path / "isles", kind, source)), tmp_path / "work")

    (case,) = tree.find_collection(isles2022.find_cases).cases
    tree.extract_images(case.images["DWI"])

    assert case.images["DWI"][0].read_bytes() == (source / list_isles_paths(1)[0]).read_bytes()
    assert sum(path.stat().st_size for path in (tmp_path / "work").rglob("*") if path.is_file()) < 50_000


def test_encrypted_archive_error_has_decryption_command(source, convert_expecting_error):
    archive = source / "ATLAS_R2.0_encrypted.tar.gz"
    archive.write_bytes(base64.b64encode(b"Salted__" + bytes(64)))
    assert f"openssl aes-256-cbc -md sha256 -d -a -in {shlex.quote(str(archive))} -out " in convert_expecting_error(
        "atlas", source
    )


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_truncated_archive_is_rejected(source, tmp_path, convert_expecting_error, kind):
    shutil.make_archive(tmp_path / "atlas", kind, write_atlas_r2(source))
    (archive,) = tmp_path.glob("atlas.*")
    truncate_file(archive)
    assert f"{archive}: cannot be extracted" in convert_expecting_error("atlas", archive)


@pytest.mark.parametrize("member", ["../../../../../../escaped.nii", "{tmp_path}/escaped.nii"])
def test_member_path_traversal_is_rejected(source, tmp_path, convert_expecting_error, member):
    with zipfile.ZipFile(source / "data.zip", "w") as archive:
        archive.writestr(member.format(tmp_path=tmp_path), "x")
    assert "outside the extraction directory" in convert_expecting_error("atlas", source / "data.zip")


def test_symlink_path_traversal_is_rejected(source, tmp_path, convert_expecting_error):
    link = tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(source / "data.tar", "w") as archive:
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("link/escaped.nii"), io.BytesIO())
    assert "cannot be extracted" in convert_expecting_error("atlas", source / "data.tar")
