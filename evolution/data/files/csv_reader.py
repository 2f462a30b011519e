"""Reads delimited text files into columns of strings."""

import codecs
import csv
import gzip
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import webencodings

from evolution.core.errors import FormatError, format_file_argument
from evolution.data.files.frames import RawTable, transpose_rows
from evolution.data.files.header_detection import (
    SCAN_ROWS,
    Header,
    ReadOptions,
    Row,
    count_footer_rows,
    find_header,
    is_comment,
)
from evolution.data.files.loaded import FileOptionError
from evolution.data.numbers import is_number
from evolution.data.strings import Strings

MAX_BYTES = 2_000_000_000
_SEPARATORS = "\t;|, "  # The first wins a tie, because commas and spaces also occur in values.
_DICTIONARY_TYPE = pa.dictionary(pa.int32(), pa.string())
_HEAD_BYTES = 1 << 22
_TAIL_BYTES = 1 << 18


def read_csv(path: Path, codec: codecs.CodecInfo, options: ReadOptions) -> tuple[RawTable, str]:
    """Return the table in ``path`` and its separator, which is empty if it has one column."""
    content = _decode_text(_read_bytes(path), codec).encode()
    raw_lines = content[:_HEAD_BYTES].splitlines(keepends=True)
    if len(content) > _HEAD_BYTES:
        raw_lines.pop()  # It is truncated.
    del raw_lines[SCAN_ROWS:]
    lines = [line.decode() for line in raw_lines]
    if lines and "\0" in lines[0]:
        raise FileOptionError(
            "encoding",
            "Line 1 contains NUL characters, so it is not text. For UTF-16 without a BOM, use "
            f"{format_file_argument('encoding', 'utf-16-le')}.",
        )
    with _raise_field_size_limit():
        if directive := re.match(rb'(?i)"?sep=([\t -~])"?[,;\t ]*[\r\n]', content):
            lines[0], separator = "\n", directive[1].decode()
        else:
            separator = _detect_separator(lines, options)
        head, end_lines = _parse_head(lines, separator)
        header = find_header(head, options)
        skipped_line_count = end_lines[header.body_start - 1] if header.body_start else 0
        width = len(header.names or head[header.body_start])
        start = sum(map(len, raw_lines[:skipped_line_count]))
        end, footer_rows = _find_footer(content, start, separator, options)
        # Arrow is many times faster, but supports neither ragged rows nor a space before a quote.
        columns = None
        if not any(f'{separator} "' in line for line in lines):
            columns = _parse_with_arrow(content, slice(start, end), separator, width, head)
        if columns is None:
            text = content[start:end].decode()
            rows = _parse_checked_rows(text, separator, header, width, skipped_line_count)
            columns = transpose_rows(list(rows))
    return RawTable(header, columns, footer_rows), separator if width > 1 else ""


def _read_bytes(path: Path) -> bytes:
    """Return the content of ``path``, decompressed if its suffix is ``.gz``."""
    if path.stat().st_size <= MAX_BYTES:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            if len(content := file.read(MAX_BYTES + 1)) <= MAX_BYTES:
                return content
    raise FormatError(
        f"The file exceeds the limit of {MAX_BYTES / 1e9:g} GB of text. "
        "Save its numbers as .npy or .npz, which can be larger than memory."
    )


def _decode_text(content: bytes, codec: codecs.CodecInfo) -> str:
    """Decode ``content`` strictly, in the encoding of its BOM or else with ``codec``."""
    try:
        text, _ = webencodings.decode(content, webencodings.Encoding(codec.name, codec), "strict")
    except UnicodeDecodeError as error:
        raise FileOptionError(
            "encoding",
            f"The file is not text in {error.encoding} (byte offset {error.start:,}). Specify its "
            f"encoding, such as {format_file_argument('encoding', 'cp1252')}, or save it as UTF-8.",
        ) from None
    return str(text)


@contextmanager
def _raise_field_size_limit() -> Iterator[None]:
    """Lift the ``csv`` module's process-wide limit of 128 KiB per field within this context."""
    previous_limit = csv.field_size_limit(MAX_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _create_reader(lines: Iterable[str], separator: str) -> Any:
    """Return a ``csv.reader`` of ``lines`` that ignores spaces after ``separator``."""
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _parse_head(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """Return the rows in the first ``lines`` of a file, and the line number at which each ends."""
    reader = _create_reader(lines, separator)
    rows, end_lines = [], []
    for row in reader:
        if separator == " " and row[:1] == ["#"]:  # The space of "# " is not a separator.
            row[:2] = [f"# {''.join(row[1:2])}"]
        rows.append(row)
        end_lines.append(reader.line_num)
    # With commas, unquoted lines of this shape can also result from decimal commas.
    if rows and (separator.isspace() or lines[0].startswith('"')) and _has_row_names(rows):
        rows[0].insert(0, "")
    return rows, end_lines


def _has_row_names(rows: list[list[str]]) -> bool:
    """Return whether the header omits a first column of unique row names, as R writes it."""
    header, *body = rows
    body = [row for row in body if row]
    return (
        len(header) > 1
        and not is_comment(header)
        and not any(map(is_number, header[:1]))
        and {len(row) for row in body} == {len(header) + 1}
        and any(row[-1].strip() for row in body)
        and len({row[0] for row in body}) == len(body)
    )


def _detect_separator(lines: list[str], options: ReadOptions) -> str:
    """Return the separator that splits ``lines`` most consistently."""
    # A one-column table can have spaces in every line.
    candidates = _SEPARATORS.removesuffix(" ") if len(options.expected_names) == 1 else _SEPARATORS
    return max(candidates, key=lambda separator: _score_separator(lines, separator))


def _score_separator(lines: list[str], separator: str) -> tuple[float, bool]:
    """Return the fraction of rows with the modal width, and whether the first row has it."""
    rows, _ = _parse_head(lines, separator)
    rows = [row for row in rows if "".join(row).strip() and not is_comment(row)]
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths:
        # One column. Any separator fits, and the comma implies a decimal point.
        return 0.3, separator == ","
    ((width, count),) = widths.most_common(1)
    if separator == "," and len(rows[0]) == 1 and all(is_number(",".join(r)) for r in rows[1:]):
        return 0, False  # One column of numbers that contain commas.
    if separator == " " and (count < len(rows) or not _has_delimited_values(lines, rows[-1])):
        return 0, False
    return count / len(rows), len(rows[0]) == width


def _has_delimited_values(lines: list[str], row: Row) -> bool:
    """Return whether spaces separate quoted names or numbers, as opposed to words of a text."""
    return '" "' in lines[0] or sum(is_number(cell) and cell[-1] != "," for cell in row) > 1


def _find_footer(
    content: bytes, start: int, separator: str, options: ReadOptions
) -> tuple[int, list[Row]]:
    """Return the byte offset and the rows of the footer in ``content[start:]``."""
    tail_start = max(start, len(content) - _TAIL_BYTES)
    lines = content[tail_start:].splitlines(keepends=True)
    if tail_start > start:
        del lines[0]  # It is truncated.
    lines = lines[-SCAN_ROWS:]
    rows = [next(csv.reader([line.decode()], delimiter=separator)) for line in lines]
    first = len(rows) - count_footer_rows(rows, keep_empty_rows=options.keep_empty_rows)
    footer = b"".join(lines[first:])
    if footer.count(b'"') % 2:  # These lines end a quoted cell.
        return len(content), []
    return len(content) - len(footer), [*rows[first:]]


def _parse_with_arrow(
    content: bytes, span: slice, separator: str, width: int, head: list[list[str]]
) -> list[Strings] | None:
    """Return the columns in ``content[span]``, or None if it needs ``_parse_checked_rows``."""
    body = pa.py_buffer(content)[span]
    sample = [row for row in head if len(row) == width]
    types = [
        _DICTIONARY_TYPE if len(set(cells)) < 0.8 * len(cells) else pa.string()
        for cells in zip(*sample, strict=True)
    ]
    has_quotes = content.find(b'"', span.start, span.stop) >= 0
    table = _read_arrow_table(body, separator, types, quoted=has_quotes)
    if has_quotes and separator == "\t":
        # TSV is often written without quoting, and then a quote is an ordinary character.
        unquoted = _read_arrow_table(body, separator, types, quoted=False)
        is_valid = table is not None and _is_quoting_valid(content[span], separator)
        if unquoted is not None and not (is_valid and len(table) == len(unquoted)):
            return list(unquoted.columns)
    if table is None:
        return None
    # A stray quote can merge lines into one row, which Arrow does not report.
    if has_quotes and _has_line_breaks(table) and not _is_quoting_valid(content[span], separator):
        return None
    return list(table.columns)


def _read_arrow_table(body: pa.Buffer, separator: str, types: list[Any], *, quoted: bool) -> Any:
    """Return ``body`` as a table of ``types``, or None if it is empty or has a ragged row."""

    def handle_invalid_row(row: Any) -> str:
        return "skip" if not row.text.strip() or is_comment([row.text]) else "error"

    names = [str(index) for index in range(len(types))]
    try:
        table = pyarrow.csv.read_csv(
            body,
            pyarrow.csv.ReadOptions(column_names=names, block_size=max(1 << 20, 4096 * len(types))),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                quote_char='"' if quoted else False,
                newlines_in_values=quoted,
                ignore_empty_lines=len(types) > 1,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict(zip(names, types, strict=True))),
        )
    except pa.ArrowInvalid:
        return None
    return table if len(table) else None


def _has_line_breaks(table: pa.Table) -> bool:
    """Return whether a cell of ``table`` has a line break. Scanning its buffers is fastest."""
    chunks = (chunk for column in table.columns for chunk in column.chunks)
    texts = (bytes(getattr(chunk, "dictionary", chunk).buffers()[2] or b"") for chunk in chunks)
    return any(b"\n" in text or b"\r" in text for text in texts)


def _is_quoting_valid(text: bytes, separator: str) -> bool:
    """Return whether each quote that opens a cell of ``text`` is closed at the end of a cell."""
    delimiters = rf"\x{ord(separator):02x}\r\n"
    cell = rf'( *"([^"]|"")*" *| *([^" {delimiters}][^{delimiters}]*)?)'
    value = pa.scalar(text, pa.large_binary())
    return bool(pc.match_substring_regex(value, rf"^{cell}([{delimiters}]{cell})*$").as_py())


def _parse_checked_rows(
    text: str, separator: str, header: Header, width: int, skipped_line_count: int
) -> Iterator[Row]:
    """Yield the rows of ``text``, each with ``width`` cells.

    Raises:
        FormatError: With the line number of a row that has a stray quote or another cell count.
    """
    lines = io.StringIO(text, newline="").readlines()
    reader = _create_reader(lines, separator)
    min_width = max((index + 1 for index, name in enumerate(header.names) if name), default=width)
    first = 0
    for row in reader:
        line_number = skipped_line_count + first + 1
        source = "".join(lines[first : reader.line_num])
        is_multiline = reader.line_num > first + 1
        can_be_open = is_multiline or (reader.line_num == len(lines) and source.count('"') % 2)
        if can_be_open and not _is_quoting_valid(source.encode(), separator):
            raise FormatError(
                f"Line {line_number} opens a quote that is not closed at a cell's end."
            )
        if len(row) >= min_width and not "".join(row[width:]).strip():
            yield row[:width]
        elif not row and width == 1:
            yield [""]
        elif "".join(row).strip() and not is_comment([source]):
            raise FormatError(
                f"Line {line_number} has {len(row)} cells, and the table has {width} columns: "
                f"{separator.join(row)!r:.80}. Each line needs a cell for every column, and "
                f"a cell that contains {separator!r} needs quotes."
            )
        first = reader.line_num
