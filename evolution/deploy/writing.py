"""Writes exported files, and replaces only the unmodified files of an earlier export.

The main file ends with a manifest: the checksums of its own content and of its auxiliary files.
"""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from evolution.core.errors import ParameterError
from evolution.storage.atomic_io import replace_file

_MARKER = b"# checksums:"
_CHECKSUM_LENGTH = 12
_ONNX_DOC_STRING_TAG = b"\x32"  # ModelProto field 6, length-delimited.


def append_manifest(content: bytes, format: str, auxiliary_contents: Iterable[bytes]) -> bytes:
    """Return ``content`` with a manifest appended in a way that readers of ``format`` ignore."""
    checksums = [_compute_checksum(auxiliary) for auxiliary in auxiliary_contents]
    manifest_size = len(_format_manifest([bytes(_CHECKSUM_LENGTH), *checksums]))
    if format == "keras":  # A ZIP archive ends with the length of its comment.
        content = content[:-2] + manifest_size.to_bytes(2, "little")
    elif format == "onnx":
        content += _ONNX_DOC_STRING_TAG + manifest_size.to_bytes()
    return content + _format_manifest([_compute_checksum(content), *checksums])


def write_files(path: Path, content: bytes, auxiliary_files: Mapping[Path, bytes]) -> None:
    """Write ``content`` to ``path``, and each of ``auxiliary_files``.

    Raises:
        ParameterError: One of the paths holds data that is not an unmodified earlier export to
            ``path``. Nothing is written.
    """
    exported = _read_manifest(path)
    files = {path: content, **auxiliary_files}
    for file_path, new_content in files.items():
        old_content = file_path.read_bytes() if file_path.exists() else b""
        if old_content not in (b"", new_content) and _compute_checksum(old_content) not in exported:
            raise ParameterError(
                "file",
                f"{file_path} exists and is not an unmodified file of an earlier export to "
                f"{path.name}. Move or delete it, or export under another name.",
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    for file_path, new_content in reversed(files.items()):  # The main file is written last.
        replace_file(file_path, new_content)


def _read_manifest(path: Path) -> set[bytes]:
    """Return the checksums of an export's files, or none if its main file ``path`` was modified."""
    content = path.read_bytes() if path.exists() else b""
    body, _, manifest = content.rpartition(_MARKER)
    checksums = manifest.split()[1:]
    is_intact = content == body + _format_manifest([_compute_checksum(body), *checksums])
    if not is_intact or any(len(checksum) != _CHECKSUM_LENGTH for checksum in checksums):
        return set()
    return {_compute_checksum(content), *checksums}


def _format_manifest(checksums: Iterable[bytes]) -> bytes:
    """Return the line that lists ``checksums``. It is also a Python comment."""
    return b" ".join([_MARKER, *checksums]) + b"\n"


def _compute_checksum(content: bytes) -> bytes:
    """Return a truncated hexadecimal SHA-256 digest of ``content``."""
    return hashlib.sha256(content).hexdigest()[:_CHECKSUM_LENGTH].encode()
