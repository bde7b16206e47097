"""A JSON object in a mask's header: a NIfTI comment extension, or keys of an NRRD or MetaImage header."""

import base64
import io
import json
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, cast

import nibabel as nib
from isal import igzip
from nibabel.nifti1 import Nifti1Extension

from nnunetv2_transrender.imaging.formats import (
    METAIMAGE_SUFFIXES,
    NIFTI_SUFFIXES,
    NRRD_SUFFIXES,
    WRITABLE_SUFFIXES,
    get_image_suffix,
)
from nnunetv2_transrender.imaging.nifti import DECOMPRESSION_ERRORS
from nnunetv2_transrender.utils.files import stage_output

HEADER_KEY = "transrender_provenance"
_JSON_PREFIX = f'{{"{HEADER_KEY}":'.encode()
_MAX_HEADER_BYTES = 2**18
_MAX_VALUE_LENGTH = 200  # MetaImage readers have a fixed line buffer, so a long value spans several keys
_KEY_LINE = re.compile(rb"^%s_(\d+) ?:?= ?(\S*)\r?\n" % HEADER_KEY.encode(), re.MULTILINE)
_END_OF_KEYS = re.compile(rb"^(\r?\n|ElementDataFile\b)|\Z", re.MULTILINE)


def read_header_json(mask: Path) -> Any:
    """Return what `write_header_json` stored in `mask`, or None. Raise `ValueError` if it is malformed."""
    if (suffix := get_image_suffix(mask.name)) not in WRITABLE_SUFFIXES:
        return None
    try:
        with mask.open("rb") as file:
            header = _decompress_stream(file).read(_MAX_HEADER_BYTES)
    except (OSError, *DECOMPRESSION_ERRORS):  # reading the voxels reports the error
        return None
    if suffix not in NIFTI_SUFFIXES:
        chunks = sorted((int(index), text) for index, text in _KEY_LINE.findall(header[: _find_end_of_keys(header)]))
        header = base64.b64decode(b"".join(text for _, text in chunks))
    if (start := header.find(_JSON_PREFIX)) < 0:
        return None
    return json.JSONDecoder().raw_decode(header[start:].decode("latin-1"))[0][HEADER_KEY]


def write_header_json(mask: Path, content: Mapping[str, Any]) -> None:
    """Store `content` in `mask` atomically, preserving its voxels and other fields. Other formats are not changed."""
    if (suffix := get_image_suffix(mask.name)) not in WRITABLE_SUFFIXES:
        return
    text, mode = _encode_json(content), mask.stat().st_mode
    if suffix in (*NRRD_SUFFIXES, *METAIMAGE_SUFFIXES):
        updated = _replace_keys(mask.read_bytes(), text, ":=" if suffix in NRRD_SUFFIXES else " = ")
    else:
        with mask.open("rb") as file:
            updated = _replace_extension(_decompress_stream(file).read(), text)
        updated = igzip.compress(updated, 1, mtime=0) if suffix.endswith(".gz") else updated
    with stage_output(mask) as staged:
        staged.write_bytes(updated)
    if mask.stat().st_mode != mode:
        mask.chmod(mode)


def attach_header_json(mask: nib.Nifti1Image, content: Mapping[str, Any]) -> None:
    """Store `content` in the header of the in-memory image `mask`, as `write_header_json` does in a file."""
    mask.header.extensions.append(Nifti1Extension("comment", _encode_json(content)))


def _encode_json(content: Mapping[str, Any]) -> bytes:
    return json.dumps({HEADER_KEY: content}, separators=(",", ":")).encode()


def _decompress_stream(file: io.BufferedReader) -> IO[bytes]:
    return cast(IO[bytes], igzip.open(file)) if file.peek(2).startswith(b"\x1f\x8b") else file


def _replace_extension(nifti: bytes, text: bytes) -> bytes:
    """Return the uncompressed file `nifti` with `text` as its only provenance extension."""
    header_class = nib.Nifti1Header if nib.Nifti1Header.may_contain_header(nifti) else nib.Nifti2Header
    header = header_class.from_fileobj(io.BytesIO(nifti), check=False)
    voxel_offset = max(header.get_data_offset(), header.single_vox_offset)
    others = [old for old in header.extensions if old.get_code() != 6 or _JSON_PREFIX not in old.get_content()]
    header.extensions[:] = [*others, Nifti1Extension("comment", text)]
    header.set_data_offset(0)  # nibabel then computes it
    header.write_to(stream := io.BytesIO())
    return stream.getvalue() + nifti[voxel_offset:]


def _replace_keys(content: bytes, text: bytes, separator: str) -> bytes:
    """Return an NRRD or MetaImage file with `text` in its provenance keys, as base64, which needs no escaping."""
    end, chunks = _find_end_of_keys(content), textwrap.wrap(base64.b64encode(text).decode(), _MAX_VALUE_LENGTH)
    lines = "".join(f"{HEADER_KEY}_{index}{separator}{chunk}\n" for index, chunk in enumerate(chunks))
    return _KEY_LINE.sub(b"", content[:end]) + lines.encode() + content[end:]


def _find_end_of_keys(content: bytes) -> int:
    return next(_END_OF_KEYS.finditer(content)).start()
