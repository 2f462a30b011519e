"""Lays out and plots a Plan, with a row for each block and a lane for each connection."""

import io
from dataclasses import dataclass, field

from PIL import Image, ImageDraw, ImageFont

from evolution.plan.plan import Plan, Step

COLUMNS = "layers", "output", "parameters", "place"
MUTED_COLOR = "#7b8794"
_COLORS = {
    "Conv": "#2680c2",
    "Dense": "#8662c7",
    "Pooling": "#27ab83",
    "Add": "#f0b429",
    "Concatenate": "#f0b429",
}
_ROW_HEIGHT, _LANE_WIDTH, _MARGIN, _GAP, _RADIUS = 40, 18, 24, 36, 9
_MAX_ROWS = 150
_TEXT_COLOR = "#1f2933"


@dataclass
class Block:
    """The ``steps`` of one primitive or merge, and the row indices of its ``inputs``."""

    steps: list[Step] = field(default_factory=list)
    inputs: set[int] = field(default_factory=set)

    @property
    def color(self) -> str:
        kinds = " ".join(step.kind for step in self.steps)
        return next((color for word, color in _COLORS.items() if word in kinds), MUTED_COLOR)

    @property
    def cells(self) -> list[str]:
        params, last = sum(step.params for step in self.steps), self.steps[-1]
        return [
            ", ".join(map(_format_step, self.steps)),
            " x ".join(map(str, last.shape)),
            f"{params:,}" if params else "",
            "/".join(last.path[1:] or last.path),
        ]


def group_steps(plan: Plan) -> list[Block]:
    """Group the consecutive steps of each primitive in ``plan`` into one block."""
    blocks: list[Block] = []
    rows: list[int] = []
    for step in plan.steps:
        last = blocks[-1].steps[-1] if blocks else None
        if not (
            last
            and step.primitive
            and (last.placement, last.primitive) == (step.placement, step.primitive)
        ):
            blocks.append(Block())
        rows.append(len(blocks) - 1)
        blocks[-1].steps.append(step)
        blocks[-1].inputs |= {rows[i] for i in step.inputs} - {rows[-1]}
    return blocks


def assign_lanes(blocks: list[Block]) -> dict[tuple[int, int], int]:
    """Return a lane index for each connection of ``blocks``. Overlapping ones differ."""
    connections = [(source, row) for row, block in enumerate(blocks) for source in block.inputs]
    lanes: dict[tuple[int, int], int] = {}
    for top, bottom in sorted(connections, key=lambda pair: pair[1] - pair[0]):
        used_lanes = {lane for (a, b), lane in lanes.items() if a < bottom and top < b}
        first = int(bottom - top > 1)
        lanes[top, bottom] = min(set(range(first, len(used_lanes) + 2)) - used_lanes)
    return lanes


def _format_step(step: Step) -> str:
    if step.kind == "Activation":
        return str(step.arguments["activation"])
    if step.role in ("gate", "projection", "whitening"):
        return step.role
    window = step.arguments.get("kernel_size") or step.arguments.get("pool_size")
    name = step.kind.replace("Normalization", "Norm")
    return f"{name} {'x'.join(map(str, window))}" if isinstance(window, tuple) else name


def plot_plan(plan: Plan, title: str) -> bytes:
    """Return a PNG image of the first 150 blocks of ``plan``, under ``title``."""
    blocks = group_steps(plan)[:_MAX_ROWS]
    lanes = assign_lanes(blocks)
    font = ImageFont.load_default(22)
    table = [list(COLUMNS), *(block.cells for block in blocks)]
    widths = [max(font.getlength(cell) for cell in column) for column in zip(*table, strict=True)]
    axis_x = _MARGIN + _RADIUS + _LANE_WIDTH * max(lanes.values(), default=0)
    title = f"{title}, {plan.param_count:,} parameters, {plan.flops:,} FLOPs"
    right = max(axis_x + sum(widths) + _GAP * len(widths), _MARGIN + font.getlength(title))
    image = Image.new("RGB", (int(right) + _MARGIN, _get_row_center(len(blocks))), "white")
    canvas = ImageDraw.Draw(image)
    canvas.text((_MARGIN, _get_row_center(-2)), title, _TEXT_COLOR, font, anchor="lm")
    for (source, target), lane in lanes.items():
        top, bottom, side = (
            _get_row_center(source),
            _get_row_center(target),
            axis_x - _LANE_WIDTH * lane,
        )
        bend = _ROW_HEIGHT // 2
        points = [(axis_x, top), (side, top + bend), (side, bottom - bend), (axis_x, bottom)]
        canvas.line(points, MUTED_COLOR, width=3, joint="curve")
    for row, cells in enumerate(table, start=-1):
        left, y = float(axis_x + _GAP), _get_row_center(row)
        for column, (cell, width) in enumerate(zip(cells, widths, strict=True)):
            canvas.text(
                (left, y),
                cell,
                MUTED_COLOR if row < 0 or column == 3 else _TEXT_COLOR,
                font,
                anchor="lm",
            )
            left += width + _GAP
        if row >= 0:
            canvas.circle((axis_x, y), _RADIUS, blocks[row].color)
    image.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def _get_row_center(row: int) -> int:
    return _ROW_HEIGHT * (row + 3)
