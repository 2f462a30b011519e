"""Version checks, error handling and lazy deserialization for all stored formats."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

from evolution.core.errors import FormatError
from evolution.core.validation import check_int

_PARSE_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    zlib.error,
)


@contextmanager
def wrap_format_errors(name: object, verdict: str = "is damaged") -> Iterator[None]:
    """Convert parsing errors to a ``FormatError`` with the message ``name verdict: cause``."""
    try:
        yield
    except RecursionError as error:
        raise FormatError(f"{name} {verdict}: it is nested too deeply.") from error
    except _PARSE_ERRORS as error:
        if isinstance(error, FormatError) and str(name) in str(error):
            raise
        cause = f"it lacks {error}." if isinstance(error, KeyError) else str(error)
        raise FormatError(f"{name} {verdict}: {cause:.1000}") from error


def check_version(name: object, version: object, max_version: int) -> None:
    """Raise ``FormatError`` if the ``version`` of the file ``name`` exceeds ``max_version``."""
    if check_int("its format version", version, low=1) > max_version:
        raise FormatError(
            f"{name} has format version {version}, and this version of Evolution reads up to "
            f"{max_version}. Upgrade Evolution."
        )


class LazyFields:
    """A base for frozen dataclasses that are loaded in bulk, but rarely read in full."""

    @classmethod
    def create_lazy(cls, known: Mapping[str, Any], **factories: Callable[[], Any]) -> Self:
        """Create an instance with the ``known`` attributes, and ``factories`` for the lazy ones."""
        instance = object.__new__(cls)
        instance.__dict__.update(known, _factories=factories)
        return instance

    if not TYPE_CHECKING:  # A type checker would accept any attribute name.

        def __getattr__(self, name: str) -> Any:
            if factory := self.__dict__.get("_factories", {}).get(name):
                self.__dict__[name] = factory()
            return object.__getattribute__(self, name)
