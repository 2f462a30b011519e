"""``read``, which selects a reader by the suffix of a path."""

import codecs
import csv
import os
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree.ElementTree import ParseError

import pyarrow as pa
from python_calamine import CalamineError

from evolution.core.errors import FormatError, ParameterError, format_parameter
from evolution.core.validation import check_choice, check_int, format_suggestion
from evolution.data.files import excel, images, parquet
from evolution.data.files.arrays import read_npy, read_npz
from evolution.data.files.csv_reader import read_csv
from evolution.data.files.frames import build_frame
from evolution.data.files.header_detection import ReadOptions
from evolution.data.files.loaded import FileOptionError, Loaded

_CSV_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat", "")
_PARSE_ERRORS = (
    CalamineError,
    EOFError,
    ParseError,
    csv.Error,
    pa.ArrowInvalid,
    UnicodeDecodeError,
    zipfile.BadZipFile,
    zlib.error,
)


def read(
    path: str | os.PathLike[str],
    *,
    like: tuple[int, ...] | None = None,
    image_size: int | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    names: Collection[str] = (),
    labelled: bool = True,
) -> Loaded:
    """Read a table, a NumPy file, an image or a directory of images.

    The cells of a CSV file or a workbook remain strings: the search infers the column types.

    Args:
        path: The file or directory. Its suffix selects the reader.
        like: A model's input shape, to which images are resized.
        image_size: The longer side of images in pixels, if ``like`` is None.
        sheet: The worksheet to read.
        decimal: The decimal separator, ``"."`` or ``","``. It is recorded in ``x.attrs``.
        encoding: The encoding of a text file that has no BOM. The default is UTF-8.
        names: Column names that identify the header row.
        labelled: False for prediction input, which keeps empty rows and unlabeled images.

    Returns:
        The inputs ``x``, any labels and test set, and the skipped rows in ``passed_over``.

    Raises:
        FileNotFoundError: If ``path`` does not exist.
        FormatError: If the file is corrupt, too large or ambiguous.
        ValueError: If an option is invalid.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "prices.csv")
        ...     _ = path.write_text("Price list\\n\\nsku;price\\n007;12\\n012;980\\n")
        ...     loaded = read(path)
        >>> loaded.x["sku"].tolist(), loaded.passed_over
        (['007', '012'], ('Price list',))
    """
    check_choice("decimal", decimal, (None, ".", ","))
    if image_size is not None:
        check_int("image_size", image_size, 1, 4096)
    codec = _find_codec(encoding or "utf-8")
    path = Path(path).expanduser()
    if not path.exists():
        siblings = (entry.name for entry in path.parent.glob("*"))
        raise FileNotFoundError(f"{path} does not exist.{format_suggestion(path.name, siblings)}")
    suffix = path.suffix.lower()
    if suffix in images.SUFFIXES or (path.is_dir() and suffix not in parquet.SUFFIXES):
        return images.read_images(path, like, image_size, labeled=labelled)
    options = ReadOptions(expected_names=names, keep_empty_rows=not labelled)
    with _wrap_format_errors(path):
        if suffix in (".npy", ".npz"):
            return read_npy(path) if suffix == ".npy" else read_npz(path)
        if suffix in parquet.SUFFIXES:
            return Loaded(parquet.read_parquet(path))
        if suffix in excel.SUFFIXES:
            table, separator = excel.read_workbook(path, sheet, options), ","
        elif Path(path.name.lower().removesuffix(".gz")).suffix in _CSV_SUFFIXES:
            table, separator = read_csv(path, codec, options)
        else:
            raise FormatError(
                "Expected the suffix .csv, .tsv, .csv.gz, .xlsx, .parquet, .npz or .npy, "
                "an image, or a directory of images."
            )
        frame, skipped_rows = build_frame(table, keep_empty_rows=options.keep_empty_rows)
        frame.attrs = {"separator": separator, "decimal": decimal, "encoding": encoding}
        return Loaded(frame, passed_over=skipped_rows)


def _find_codec(encoding: str) -> codecs.CodecInfo:
    """Return the codec named ``encoding``, which must decode bytes to text."""
    try:
        "".encode(encoding)  # Unlike codecs.lookup, this rejects codecs such as "zip".
    except LookupError:
        raise ParameterError(
            "encoding",
            f"{format_parameter('encoding')} must be a name such as 'cp1252', got {encoding!r}.",
        ) from None
    return codecs.lookup(encoding)


@contextmanager
def _wrap_format_errors(path: Path) -> Iterator[None]:
    """Convert parser errors to ``FormatError``, and add ``path`` to their messages."""
    try:
        yield
    except FileOptionError as error:
        raise FileOptionError(error.parameter, f"Cannot read {path}. {error}") from None
    except FormatError as error:
        raise FormatError(f"Cannot read {path}. {error}") from None
    except (*_PARSE_ERRORS, OSError) as error:
        if getattr(error, "filename", None):  # An operating system error already names the file.
            raise
        raise FormatError(
            f"Cannot read {path}. The file is corrupt, or is not a {path.suffix} file: {error}"
        ) from error
