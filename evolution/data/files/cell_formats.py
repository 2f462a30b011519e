"""Reads what Calamine does not expose of a workbook: percent formats, formulas and extents."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

_BUILT_IN_PERCENT_FORMATS = {"9", "10"}
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"

Position = tuple[int, int]


@dataclass
class SheetFormats:
    """Cell metadata of one worksheet. A position is a zero-based ``(row, column)`` pair.

    Attributes:
        percent_cells: The positions of values with a percent format.
        uncomputed_formula: The position of the first formula that has no stored value.
        last_row: The largest row index of a value. It is computed for XLSX only.
        last_column: The largest column index of a value. It is computed for XLSX only.
    """

    percent_cells: set[Position] = field(default_factory=set)
    uncomputed_formula: Position | None = None
    last_row: int = 0
    last_column: int = 0


def read_sheet_formats(path: Path, sheet: str) -> SheetFormats:
    """Return the cell metadata of ``sheet`` in the workbook ``path``. XLSB yields none."""
    with path.open("rb") as file:
        if file.read(len(_OLE_SIGNATURE)) == _OLE_SIGNATURE:
            return _scan_xls(path, sheet)
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" in archive.namelist():
            return _scan_xlsx(archive, sheet)
        if "content.xml" in archive.namelist():
            return _scan_ods(archive, sheet)
    return SheetFormats()


def format_position(row: int, column: int) -> str:
    """Return the A1 reference of a zero-based position."""
    letters = ""
    while column >= 0:
        letters, column = chr(ord("A") + column % 26) + letters, column // 26 - 1
    return f"{letters}{row + 1}"


def _parse_column(reference: str) -> int:
    """Return the zero-based column index of an A1 ``reference``."""
    number = 0
    for letter in reference.rstrip("0123456789").upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1


def _is_percent_format(code: str) -> bool:
    """Return whether the number format ``code`` has a percent sign that is not a literal."""
    return "%" in re.sub(r'"[^"]*"|[\\_*].', "", code)


def _scan_xlsx(archive: zipfile.ZipFile, sheet: str) -> SheetFormats:
    """Collect the cell metadata of ``sheet`` from an XLSX ``archive``."""
    workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    percent_styles = _find_percent_styles(archive)
    formats, first_formula, has_nonzero_result = SheetFormats(), None, False
    for (row, column), cell in _iterate_xlsx_cells(archive, _find_part(archive, workbook, sheet)):
        children = {child.tag.rpartition("}")[2]: child.text for child in cell}
        formats.last_row = max(formats.last_row, row)
        formats.last_column = max(formats.last_column, column)
        if cell.get("s") in percent_styles:
            formats.percent_cells.add((row, column))
        if "f" in children:
            first_formula = first_formula or (row, column)
            has_nonzero_result |= children.get("v") != "0"
            is_empty_string = cell.get("t") == "str" and "v" in children
            if not (children.get("v") or is_empty_string or "is" in children):
                formats.uncomputed_formula = formats.uncomputed_formula or (row, column)
    # XlsxWriter stores 0 for every formula, and requests a recalculation on load.
    if workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None and not has_nonzero_result:
        formats.uncomputed_formula = first_formula
    return formats


def _find_part(archive: zipfile.ZipFile, workbook: ElementTree.Element, sheet: str) -> str:
    """Return the name of the ``archive`` member that contains the cells of ``sheet``."""
    element = next(item for item in workbook.iterfind(".//{*}sheet") if item.get("name") == sheet)
    identifier = next(value for key, value in element.items() if key.endswith("}id"))
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(item.attrib["Target"] for item in relationships if item.get("Id") == identifier)
    return posixpath.normpath(posixpath.join("/xl", target)).lstrip("/")


def _find_percent_styles(archive: zipfile.ZipFile) -> set[str]:
    """Return the indices of the cell styles in an XLSX ``archive`` that display percentages."""
    if "xl/styles.xml" not in archive.namelist():
        return set()
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    format_ids = _BUILT_IN_PERCENT_FORMATS | {
        element.get("numFmtId", "")
        for element in styles.iterfind("{*}numFmts/{*}numFmt")
        if _is_percent_format(element.get("formatCode", ""))
    }
    cell_styles = enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
    return {str(index) for index, style in cell_styles if style.get("numFmtId") in format_ids}


def _iterate_xlsx_cells(
    archive: zipfile.ZipFile, part: str
) -> Iterator[tuple[Position, ElementTree.Element]]:
    """Yield the position and the element of each cell in ``part`` that has a value or formula."""
    row = -1
    with archive.open(part) as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag.endswith("}row"):
                row, column = int(element.get("r", row + 2)) - 1, -1
                for cell in element:
                    column = _parse_column(cell.attrib["r"]) if "r" in cell.attrib else column + 1
                    if len(cell):
                        yield (row, column), cell
                element.clear()


def _scan_ods(archive: zipfile.ZipFile, sheet: str) -> SheetFormats:
    """Collect the cell metadata of ``sheet`` from an OpenDocument ``archive``."""
    formats, row = SheetFormats(), 0
    with archive.open("content.xml") as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag == f"{_ODS_TABLE}table":
                if element.get(f"{_ODS_TABLE}name") == sheet:
                    break
                formats, row = SheetFormats(), 0
            elif element.tag == f"{_ODS_TABLE}table-row":
                rows = range(row, row + int(element.get(f"{_ODS_TABLE}number-rows-repeated", 1)))
                _scan_ods_row(element, rows, formats)
                row = rows.stop
                element.clear()
    return formats


def _scan_ods_row(element: ElementTree.Element, rows: range, formats: SheetFormats) -> None:
    """Add to ``formats`` the cells of the row ``element``, which repeats over ``rows``."""
    start = 0
    for cell in element:
        columns = range(start, start + int(cell.get(f"{_ODS_TABLE}number-columns-repeated", 1)))
        if cell.get(_ODS_VALUE_TYPE) == "percentage":
            formats.percent_cells.update((row, column) for row in rows for column in columns)
        # An empty string result has no value type, but has an empty paragraph.
        elif cell.get(f"{_ODS_TABLE}formula") and not (cell.get(_ODS_VALUE_TYPE) or len(cell)):
            formats.uncomputed_formula = formats.uncomputed_formula or (rows.start, start)
        start = columns.stop


def _scan_xls(path: Path, sheet: str) -> SheetFormats:
    """Collect the percent cells of ``sheet`` from the XLS file ``path``."""
    import xlrd

    try:
        workbook = xlrd.open_workbook(path, logfile=io.StringIO(), formatting_info=True)
    except (xlrd.XLRDError, xlrd.compdoc.CompDocError) as error:
        raise OSError(error) from error
    percent_styles = {
        index
        for index, style in enumerate(workbook.xf_list)
        if _is_percent_format(workbook.format_map[style.format_key].format_str or "")
    }
    return SheetFormats(
        {
            (row, column)
            for row, cells in enumerate(workbook.sheet_by_name(sheet).get_rows())
            for column, cell in enumerate(cells)
            if cell.xf_index in percent_styles
        }
    )
