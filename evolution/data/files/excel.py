"""Reads a worksheet into columns of strings, so that it is parsed like its CSV export."""

import datetime
import re
import zipfile
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from evolution.core.errors import FormatError, format_file_argument
from evolution.core.validation import format_suggestion
from evolution.data.files.cell_formats import SheetFormats, format_position, read_sheet_formats
from evolution.data.files.frames import RawTable, transpose_rows
from evolution.data.files.header_detection import (
    SCAN_ROWS,
    ReadOptions,
    count_footer_rows,
    find_header,
)
from evolution.data.files.loaded import FileOptionError

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_CELLS = 20_000_000
MAX_BYTES = 1_000_000_000
_MAIN_SHEET_RATIO = 4


class _Worksheet(NamedTuple):
    cells: CalamineSheet
    formats: SheetFormats


def read_workbook(path: Path, sheet: str | None, options: ReadOptions) -> RawTable:
    """Return the table on ``sheet`` of the workbook ``path``, by default on its largest sheet."""
    _check_archive_size(path)
    with path.open("rb") as file:  # Calamine would not recognize an uppercase suffix.
        workbook = CalamineWorkbook.from_filelike(file)
    if sheet is None:
        worksheet = _load_main_sheet(path, workbook)
    elif sheet in workbook.sheet_names:
        worksheet = _load_sheet(path, workbook, sheet)
    else:
        hint = format_suggestion(sheet, workbook.sheet_names)
        raise FileOptionError(
            "sheet", f"The workbook has no sheet {sheet!r}, only {workbook.sheet_names}.{hint}"
        )
    rows = _format_rows(worksheet)
    header = find_header(rows[:SCAN_ROWS], options)
    tail = rows[header.body_start :][-SCAN_ROWS:]
    end = len(rows) - count_footer_rows(tail, keep_empty_rows=options.keep_empty_rows)
    return RawTable(header, transpose_rows(rows[header.body_start : end]), rows[end:])


def _check_archive_size(path: Path) -> None:
    """Raise if ``path`` is a ZIP archive that decompresses to more than ``MAX_BYTES``."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(item.file_size for item in archive.infolist()) > MAX_BYTES:
                raise FormatError(
                    f"The workbook decompresses to over {MAX_BYTES / 1e9:g} GB. Save it as CSV."
                )


def _load_sheet(path: Path, workbook: CalamineWorkbook, name: str) -> _Worksheet:
    """Load the sheet ``name``, after checking its extent: Calamine allocates every cell in it."""
    try:
        formats = read_sheet_formats(path, name)
    except (KeyError, StopIteration, ValueError) as error:
        raise FormatError(f"The sheet {name!r} is corrupt: {error!r}") from error
    if (formats.last_row + 1) * (formats.last_column + 1) > MAX_CELLS:
        raise FormatError(
            f"The values of the sheet {name!r} extend to the cell "
            f"{format_position(formats.last_row, formats.last_column)}, beyond the limit of "
            f"{MAX_CELLS:,} cells. Delete stray values, or save the sheet as CSV."
        )
    return _Worksheet(workbook.get_sheet_by_name(name, load_merged_cells=False), formats)


def _load_main_sheet(path: Path, workbook: CalamineWorkbook) -> _Worksheet:
    """Load the visible sheet that has at least four times as many cells as any other."""
    worksheets = {
        metadata.name: _load_sheet(path, workbook, metadata.name)
        for metadata in workbook.sheets_metadata
        if metadata.typ == SheetTypeEnum.WorkSheet and metadata.visible == SheetVisibleEnum.Visible
    }
    sizes = {name: cells.height * cells.width for name, (cells, _) in worksheets.items()}
    if not any(sizes.values()):
        raise FormatError("The workbook is empty.")
    names = [name for name, size in sizes.items() if _MAIN_SHEET_RATIO * size > max(sizes.values())]
    if len(names) > 1:
        raise FileOptionError(
            "sheet",
            f"The workbook has tables on the sheets {names}. Select one, such as "
            f"{format_file_argument('sheet', names[0])}.",
        )
    return worksheets[names[0]]


def _format_rows(worksheet: _Worksheet) -> list[list[str]]:
    """Return the cells of ``worksheet`` as strings. Raise if a formula has no stored value."""
    cells, formats = worksheet
    if formats.uncomputed_formula:
        raise FormatError(
            f"The formula in cell {format_position(*formats.uncomputed_formula)} of the sheet "
            f"{cells.name!r} has no stored value. Recalculate and save the workbook in a "
            "spreadsheet application."
        )
    first_row, first_column = cells.start or (0, 0)
    return [
        [
            _format_cell(value, is_percent=(row, column) in formats.percent_cells)
            for column, value in enumerate(values, first_column)
        ]
        for row, values in enumerate(cells.to_python(), first_row)
    ]


def _format_cell(value: object, *, is_percent: bool) -> str:
    """Return ``value`` as a string at full precision. A percentage of 0.021 is ``"2.1%"``."""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if type(value) not in (int, float):
        return str(value)
    text = f"{Decimal(repr(value)).scaleb(2):f}" if is_percent else repr(value).removesuffix(".0")
    # A fourth decimal prevents 1.234 from being parsed as 1234.
    text = re.sub(r"^-?[1-9]\d{0,2}\.\d{3}$", r"\g<0>0", text)
    return f"{text}%" if is_percent else text
