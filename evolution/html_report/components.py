"""The components of a report page. Their strings are plain text, which the template escapes."""

import base64
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from evolution.html_report.chart import Chart
from evolution.monitoring.plan_plot import Block, assign_lanes, group_steps
from evolution.plan.plan import Plan


class SummaryMetric(NamedTuple):
    """A metric in the page header, with a ``note`` below its ``value``."""

    label: str
    value: str
    note: str = ""


class BarCell(NamedTuple):
    """A table cell whose background is filled to ``fraction``, from 0 to 1."""

    fraction: float
    text: str


class ExpandableCell(NamedTuple):
    """A table cell that shows ``text``, and ``full_text`` when expanded."""

    text: str
    full_text: str


class Table(NamedTuple):
    """A table. Columns whose index is not in ``text_columns`` are aligned as numbers."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str | BarCell | ExpandableCell]]
    text_columns: tuple[int, ...] = (0,)

    @classmethod
    def from_mapping(cls, fields: Mapping[str, str]) -> Table:
        """Return a two-column table of the non-empty ``fields``, without a header."""
        return cls((), [[name, value] for name, value in fields.items() if value], (0, 1))


class ConfusionMatrix(NamedTuple):
    """Sample ``counts``, indexed by true class and then by predicted class."""

    labels: Sequence[str]
    counts: Sequence[Sequence[int]]


class SvgImage(NamedTuple):
    """An embedded SVG image, with ``description`` as its alternative text."""

    description: str
    svg: bytes

    @property
    def data_url(self) -> str:
        """The image as a base64 ``data:`` URL."""
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg).decode()


class NetworkDiagram(NamedTuple):
    """The layer ``blocks`` of a network, and the lane in which each connection is drawn."""

    blocks: Sequence[Block]
    lanes: Mapping[tuple[int, int], int]

    @classmethod
    def from_plan(cls, plan: Plan) -> NetworkDiagram:
        """Return the diagram of ``plan``."""
        blocks = group_steps(plan)
        return cls(blocks, assign_lanes(blocks))


class Section(NamedTuple):
    """A titled section of the page, with an introductory ``note``."""

    title: str
    note: str
    components: Sequence[Chart | Table | ConfusionMatrix | SvgImage | NetworkDiagram] = ()


class Page(NamedTuple):
    """The content of a report."""

    mode: str
    status: str
    metrics: Sequence[SummaryMetric]
    sections: Sequence[Section]
    warnings: Sequence[str] = ()


def format_status(stop_reason: str | None) -> str:
    """Return the status line of a run, whose ``stop_reason`` is None until it ends."""
    if stop_reason is None:
        return "In progress, or killed before completion."
    return f"Ended (stop reason: {stop_reason})."
