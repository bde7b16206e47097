"""A cache of image digests, stored beside the data so that each file is hashed only once."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from isal.isal_zlib import crc32

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.formats import get_data_path
from nnunetv2_transrender.utils.files import read_json, write_json

DIGESTS_FILE = "transrender_digests.json"
_GZIP_TRAILER_BYTES = 8  # the content's checksum and length


class DigestCache:
    """Lists of digests by key, initialized from the cache files in `directories`."""

    def __init__(self, *directories: Path | None) -> None:
        self._digests = {key: value for path in directories if path for key, value in _read_cache_file(path).items()}
        self._unsaved: dict[str, list[str]] = {}

    def get_or_compute(self, key: str, compute: Callable[[], list[str]]) -> list[str]:
        """Return the digests under `key`, calling `compute` on a cache miss."""
        if key not in self._digests:
            self._digests[key] = self._unsaved[key] = compute()
        return self._digests[key]

    def get_file_digests(self, file: object, compute: Callable[[], str]) -> list[str]:
        """Return a file's digest, and its source's if the converter cached that. DICOM directories are not cached."""
        if isinstance(file, Path) and get_data_path(file).is_file():
            return self.get_or_compute(compute_content_key(get_data_path(file)), lambda: [compute()])
        return [compute()]

    def save(self, directory: Path) -> None:
        """Merge the newly computed digests into the cache file in `directory`, if it is writable."""
        if self._unsaved:
            with suppress(OSError):  # shared data is often read-only
                write_json(directory / DIGESTS_FILE, _read_cache_file(directory) | self._unsaved)
            self._unsaved = {}


def compute_content_key(path: Path) -> str:
    """Return a cache key made of the file's CRC-32 and length, which for gzip are read from its trailer."""
    with path.open("rb") as file:
        if path.suffix.lower() == ".gz":
            file.seek(max(0, path.stat().st_size - _GZIP_TRAILER_BYTES))
            if any(trailer := file.read()):  # bgzip ends every file with an empty block
                return trailer.hex()
            file.seek(0)
        checksum = 0
        while chunk := file.read(2**20):
            checksum = crc32(chunk, checksum)
        return f"{checksum:08x}{file.tell():x}"


def _read_cache_file(directory: Path) -> dict[str, list[str]]:
    try:
        return read_json(directory / DIGESTS_FILE)
    except (OSError, TransRenderError):  # the digests are recomputed
        return {}
