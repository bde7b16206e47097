"""Extraction of zip and tar files. Only regular files are created, which rules out path traversal through links."""

import lzma
import os
import posixpath
import shlex
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from isal import igzip

from dataset_conversion.collection import ConversionError
from nnunetv2_transrender.data.tables import MAX_TABLE_BYTES as MAX_TABLE_BYTES
from nnunetv2_transrender.data.tables import is_table
from nnunetv2_transrender.imaging.nifti import DECOMPRESSION_ERRORS

STUB_BYTES = 4096
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".cpt")
_TAR_GZ_MAGIC = b"\x1f\x8b"
# zipfile raises RuntimeError for a password and for an unsupported compression method.
_EXTRACTION_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    lzma.LZMAError,
    RuntimeError,
    OSError,
    *DECOMPRESSION_ERRORS,
)
_OPENSSL_FLAGS = {b"U2FsdGVk": ["-a"], b"Salted__": []}  # by magic bytes: base64, or binary

_ArchiveMember = tuple[Path, int, Callable[[], Any]]  # output path, size in bytes, function that opens the member


def is_archive(path: Path) -> bool:
    """Return whether `path` has the suffix of a zip, tar or ccrypt file."""
    return path.name.lower().endswith(_ARCHIVE_SUFFIXES)


class Archive:
    """An archive that is extracted lazily into `directory`: first as stubs, which suffice to find the cases."""

    def __init__(self, path: Path, directory: Path) -> None:
        self.path = path
        self.directory = directory
        self._stubs: set[Path] = set()
        self._link_targets: dict[Path, Path] = {}

    def extract_stubs(self) -> None:
        """Extract the first `STUB_BYTES` of each member. Tables are extracted in full, since sources read them."""
        _check_not_encrypted(self.path)
        self.directory.mkdir(parents=True)
        with self._translate_errors():
            for path, size, open_member in self._iter_members():
                path.parent.mkdir(parents=True, exist_ok=True)
                with open_member() as stream:
                    if size <= STUB_BYTES or (is_table(path) and size <= MAX_TABLE_BYTES):
                        _write_member(stream, size, path)
                    else:
                        path.write_bytes(stream.read(STUB_BYTES))
                        self._stubs.add(path)
            self._materialize_links(self._link_targets)

    def extract_files(self, paths: Set[Path]) -> None:
        """Replace the stubs among `paths` with their full content. Other paths are ignored."""
        links = [link for link in self._link_targets if link in paths]
        requested = self._stubs & {*paths, *(self._link_targets[link] for link in links)}
        with self._translate_errors():
            for path, size, open_member in self._iter_members() if requested else ():
                if path in requested:
                    with open_member() as stream:
                        _write_member(stream, size, path)
            self._materialize_links(links)
        self._stubs -= requested

    def _iter_members(self) -> Iterator[_ArchiveMember]:
        return self._iter_zip_members() if self.path.suffix.lower() == ".zip" else self._iter_tar_members()

    def _iter_zip_members(self) -> Iterator[_ArchiveMember]:
        with zipfile.ZipFile(self.path) as archive:
            for member in archive.infolist():
                if not member.filename.endswith(("/", "\\")):
                    yield self._get_output_path(member.filename), member.file_size, partial(archive.open, member)

    def _iter_tar_members(self) -> Iterator[_ArchiveMember]:
        """Yield the regular files, and record the target of each link."""
        with self.path.open("rb") as file:
            # A tar has no index, so it is decompressed twice. ISA-L's speed roughly compensates for that.
            stream = igzip.IGzipFile(fileobj=file) if file.peek(2).startswith(_TAR_GZ_MAGIC) else file
            with tarfile.open(fileobj=stream) as archive:
                for member in archive:
                    if member.issym() or member.islnk():
                        base = posixpath.dirname(member.name) if member.issym() else ""
                        target = Path(os.path.normpath(self.directory / base / member.linkname))
                        self._link_targets[self._get_output_path(member.name)] = self._link_targets.get(target, target)
                    elif member.isfile():
                        yield self._get_output_path(member.name), member.size, partial(archive.extractfile, member)

    def _materialize_links(self, links: Iterable[Path]) -> None:
        """Write each link as a copy of its target if that is in the archive, else as a text file of the target path."""
        for link in links:
            target = self._link_targets[link]
            link.parent.mkdir(parents=True, exist_ok=True)
            if target.is_relative_to(self.directory) and target.is_file():
                shutil.copyfile(target, link)
            else:
                link.write_bytes(os.fsencode(target))

    def _get_output_path(self, member_name: str) -> Path:
        """Return the member's path under `directory`. Raise `ConversionError` if it is absolute or contains `..`."""
        member = PureWindowsPath(member_name)  # splits at either slash, and recognises drive letters
        if member.anchor or ".." in member.parts:
            raise ConversionError(f"its member {member_name!r} would be written outside the extraction directory")
        return self.directory.joinpath(*member.parts)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Re-raise extraction errors as a `ConversionError` that names the archive."""
        try:
            yield
        except ConversionError as error:
            raise ConversionError(f"{self.path}: {error}") from None
        except _EXTRACTION_ERRORS as error:
            reason = " ".join(str(error).split())
            raise ConversionError(f"{self.path}: cannot be extracted; is the download complete? ({reason})") from error


def _check_not_encrypted(archive: Path) -> None:
    """Raise `ConversionError`, with the decryption command, if OpenSSL or ccrypt encrypted `archive`."""
    with archive.open("rb") as file:
        flags = _OPENSSL_FLAGS.get(file.read(8))
    if flags is not None:
        output = archive.with_name("decrypted_" + archive.name.replace("_encrypted", ""))
        command = ["openssl", "aes-256-cbc", "-md", "sha256", "-d", *flags, "-in", str(archive), "-out", str(output)]
    elif archive.suffix.lower() == ".cpt":
        command = ["ccrypt", "-d", str(archive)]
    else:
        return
    raise ConversionError(
        f"{archive} is still encrypted. Decrypt it with the key that came with your data agreement, "
        f"then convert the result:\n  {shlex.join(command)}"
    )


def _write_member(stream: IO[bytes], size: int, path: Path) -> None:
    """Copy `stream` to `path`. Raise `ConversionError` if fewer than `size` bytes of disk space are free."""
    if size > shutil.disk_usage(path.parent).free:
        raise ConversionError(f"not enough disk space to extract {path.name} ({size:,} bytes)")
    with path.open("wb") as file:
        shutil.copyfileobj(stream, file)
