"""The JSON files of genomes and substrates, and size-limited file reading.

Floats keep every digit, so a round trip is exact.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

from evolution.core.validation import check_int
from evolution.core.versioning import wrap_format_errors
from evolution.storage.atomic_io import replace_file
from evolution.storage.run_directory import PathLike

MAX_BYTES = 2**25
VERSION = 1
_PREFIX = "evolution.neat."
_CLASS_NAMES = {"genome": "Genome", "hyper_genome": "HyperGenome", "substrate": "Substrate"}


class JsonFile(ABC):
    """The base class of values that are saved as JSON with a format name and version."""

    _KIND: ClassVar[str]

    @abstractmethod
    def _serialize_fields(self) -> dict[str, Any]: ...

    @classmethod
    @abstractmethod
    def _deserialize_fields(cls, fields: Any) -> Self: ...

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON values, with the keys ``format`` and ``version``."""
        return {"format": _PREFIX + self._KIND, "version": VERSION, **self._serialize_fields()}

    @classmethod
    def from_dict(cls, record: Any) -> Self:
        """Deserialize ``record``, after checking its format name and version."""
        _check_format(record, _PREFIX + cls._KIND)
        return cls._deserialize_fields(record)

    def to_json(self) -> str:
        """Serialize the value.

        Returns:
            The JSON text that ``save`` writes.
        """
        return _format_json(self.to_dict()) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Deserialize a value.

        Args:
            text: The result of ``to_json``.

        Returns:
            A value equal to the serialized one.

        Raises:
            FormatError: ``text`` is invalid, exceeds 32 MiB, or has another format or a newer
                version.
        """
        return parse_content(
            text, "The text", cls._KIND.replace("_", " "), MAX_BYTES, cls._parse_json
        )

    def save(self, path: PathLike) -> None:
        """Write the value as JSON, atomically.

        Args:
            path: The file to create or replace.
        """
        replace_file(path, self.to_json().encode())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a value from a file.

        Args:
            path: A file written by ``save``.

        Returns:
            A value equal to the saved one.

        Raises:
            FormatError: The file is invalid, exceeds 32 MiB, or has another format or a newer
                version.
        """
        return read_bytes(path, cls._KIND.replace("_", " "), MAX_BYTES, cls._parse_json)

    @classmethod
    def _parse_json(cls, text: str | bytes) -> Self:
        return cls.from_dict(json.loads(text))


def read_text[T](path: PathLike, kind: str, max_bytes: int, build: Callable[[str], T]) -> T:
    """Decode the file at ``path`` as UTF-8, and return ``build(text)``."""
    return read_bytes(path, kind, max_bytes, lambda content: build(_decode_text(content)))


def read_bytes[T](path: PathLike, kind: str, max_bytes: int, build: Callable[[bytes], T]) -> T:
    """Read at most ``max_bytes`` from ``path``, and return ``build(content)``."""
    with Path(path).expanduser().open("rb") as file:
        return parse_content(file.read(max_bytes + 1), str(path), kind, max_bytes, build)


def parse_content[Content: str | bytes, T](
    content: Content, name: str, kind: str, max_bytes: int, build: Callable[[Content], T]
) -> T:
    """Return ``build(content)``, converting errors to a ``FormatError`` that names ``name``."""
    with wrap_format_errors(name, f"cannot be read as a {kind}"):
        if len(content) > max_bytes:
            raise ValueError(f"it is longer than {max_bytes} bytes.")
        try:
            return build(content)
        except UnicodeError as error:
            raise ValueError(
                "it is not UTF-8 text. Save text as UTF-8; a pickle is never loaded."
            ) from error


def _decode_text(content: bytes) -> str:
    if b"\0" in content:  # Unmarked UTF-16 would decode, and then fail with a puzzling message.
        raise UnicodeError("Text has no zero bytes.")
    return content.decode("utf-8-sig")


def _format_json(value: Any, indent: str = "\n") -> str:
    """Format ``value`` with one line per field, neuron, link and layer, for readable diffs."""
    inner = indent + " "
    if isinstance(value, dict):
        fields = (f'{inner}"{name}": {_format_json(item, inner)}' for name, item in value.items())
        return "{" + ",".join(fields) + indent + "}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[" + ",".join(inner + json.dumps(item) for item in value) + indent + "]"
    return json.dumps(value)


def _check_format(record: Any, name: str) -> None:
    actual_format = isinstance(record, dict) and record.get("format")
    if actual_format != name:
        hint = f" It has {actual_format!r:.60}." if actual_format else ""
        if loader := _find_loader(record):
            hint += f" Read it with {loader}."
        raise ValueError(f'it lacks "format": "{name}".{hint}')
    if check_int("version", record["version"], low=1) > VERSION:
        raise ValueError(
            f"it has format version {record['version']}, and this version of Evolution reads "
            f"up to {VERSION}. Upgrade Evolution."
        )


def _find_loader(record: Any) -> str | None:
    """Return the name of the function that reads ``record``, if its format is known."""
    if not isinstance(record, dict):
        return None
    if "network_type" in record:
        return "evolution.neat.foreign.load_neat_python_network"
    class_name = _CLASS_NAMES.get(str(record.get("format")).removeprefix(_PREFIX))
    return class_name and f"neat.{class_name}.load"
