"""Renders the report of a run directory."""

from datetime import datetime
from pathlib import Path

import jinja2

from evolution.html_report.chart import VIEW_BOX_SIZE
from evolution.html_report.generation_page import build_generation_page
from evolution.html_report.search_page import build_search_page
from evolution.layer_search.storage import MODE
from evolution.storage.atomic_io import replace_file
from evolution.storage.run_directory import PathLike, RunDirectory

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["get_type_name"] = lambda value: type(value).__name__


def write_report(directory: PathLike, file: PathLike) -> Path:
    """Write a self-contained HTML report of a layer search, NEAT run or weight evolution.

    Args:
        directory: The run directory. The run can be in progress, or have been killed.
        file: The output path, ending in ``.html``. Missing parent directories are created.

    Returns:
        The path of the report.

    Raises:
        ValueError: If ``file`` has another suffix, or is a directory.
        DirectoryError: If ``directory`` contains no run.
    """
    file = Path(file).expanduser()
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise ValueError(f"file must be a path that ends in .html, got {str(file)!r}.")
    with RunDirectory.open_for_reading(directory) as run:
        is_layer_search = run.get_value("problem")["mode"] == MODE
        page = build_search_page(run) if is_layer_search else build_generation_page(run)
    html = _TEMPLATES.get_template("page.html").render(
        page=page,
        name=run.path.resolve().name,
        now=datetime.now().astimezone(),
        view_box_size=VIEW_BOX_SIZE,
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    replace_file(file, html.encode(errors="backslashreplace"))  # File names can hold surrogates.
    return file
