"""The default search spaces: architecture families that each begin as a strong network."""

import itertools
import math
from functools import partial

from evolution.data.inputs import Modality
from evolution.data.task import Task
from evolution.encoding.edge import Edge
from evolution.encoding.fixed_edge import FixedEdge
from evolution.encoding.genes import Choice, FloatRange, IntRange
from evolution.encoding.mutable_edge import MutableEdge
from evolution.encoding.one_of import OneOf
from evolution.layer_search.input_statistics import InputStatistics, compute_input_statistics
from evolution.layers import (
    GRU,
    AsSequence,
    AveragePool,
    Conv,
    Dense,
    Dropout,
    Flatten,
    GlobalAveragePool,
    GlobalMaxPool,
    Identity,
    LayerNormalization,
    Map,
    MaxPool,
    MultiHeadAttention,
    PositionFeatures,
    Whiten,
)

Extent = tuple[int, ...]

_STAGE_WIDTHS = 32, 64, 128, 192, 256
_FINAL_GRID_SIZE, _FINAL_SERIES_LENGTH = 4, 12
_MIN_POOL_COUNT = 3
_SMALL_SAMPLE_COUNT = 2000
_MAX_MAPPED_CHANNELS = 8
_MIN_TILE_SIZE = 4
_MAX_DENSE_INPUTS = 8192
_MAX_TOKEN_GRID_SIZE = 8
_INDEPENDENT_CHANNEL_CORRELATION = 0.3


def build_default_space(task: Task) -> Edge:
    """Return the space for ``task``: one network for vectors, and otherwise a choice of family."""
    if task.kind is Modality.VECTOR:
        return _build_vector_network()
    channel_count = 1 if task.stem.add_channel else task.contract.input_shape[-1]
    statistics = compute_input_statistics(task)
    build_families = (
        _build_series_families if task.kind is Modality.SIGNAL else _build_grid_families
    )
    families = build_families(task, channel_count, statistics)
    # A short search reaches only the first few, so those that the statistics suggest move up.
    first = ["convolutional"]
    if max(statistics.tile_counts) > 1:
        first.append("per_tile")
    if statistics.channel_correlation < _INDEPENDENT_CHANNEL_CORRELATION:
        first.append("per_channel")
    if not statistics.is_smooth:
        first += ["rows", "dense", "columns", "axial"]
    labels = [label for label in first if label in families] + list(families)
    return OneOf({label: families[label] for label in labels}, name="family")


def _build_vector_network() -> Edge:
    # Normalized layers learn faster, but on a small table they also overfit faster.
    dense = partial(Dense, activation=Choice("silu", "relu", "tanh"), normalize=Choice(False, True))
    width = IntRange(4, 512, step=4, start=128)
    return FixedEdge.chain(
        dense(width, name="entry"),
        _build_cell("cell", dense(), dense(width), Dropout(FloatRange(0, 0.5))),
        _build_dropout(0.1),
    )


def _build_series_families(
    task: Task, channel_count: int, statistics: InputStatistics
) -> dict[str, Edge]:
    length, is_small = task.extent[0], task.train.size < _SMALL_SAMPLE_COUNT
    summary = OneOf({"flat": Flatten(), "pooled": Identity()}, name="summary")
    stages = _build_series_stages(length, 32, is_shallow=is_small)
    stride = max(1, length // 128)
    dilated = (
        _build_cell(f"cell{rate}", Conv(dilation_rate=rate), Conv(kernel_size=1))
        for rate in (1, 2, 4, 8, 16)
        if 4 * rate <= length // stride or rate == 1
    )
    families: dict[str, Edge] = {
        "convolutional": FixedEdge.chain(*stages, summary, _build_dropout(0.3, 0.6)),
        "dilated": FixedEdge.chain(
            Conv(_make_width(64), 2 * stride + 3, strides=stride),
            *dilated,
            _build_summary("mean"),
            _build_dropout(0.1),
        ),
        "dense": _build_dense_network(task.extent, channel_count),
        "recurrent": FixedEdge.chain(*stages[:3], GRU(_make_width(64)), _build_dropout(0.1)),
    }
    if channel_count >= _MAX_MAPPED_CHANNELS:
        families["columns"] = _build_sequence_network(task.extent, channel_count, axis=1)
    if 1 < channel_count <= _MAX_MAPPED_CHANNELS:
        encoder = _build_series_stages(length, 16, is_shallow=is_small)
        families["per_channel"] = _build_set_network(encoder, "channels")
    return families


def _build_grid_families(
    task: Task, channel_count: int, statistics: InputStatistics
) -> dict[str, Edge]:
    extent = task.extent
    whiten = task.kind is Modality.IMAGE and channel_count <= 4
    stages = _build_grid_stages(extent, whiten=whiten)
    # A class shows in one location, where a quantity is more often a sum over all locations.
    summary = _build_summary("max" if task.head.classify else "mean")
    families: dict[str, Edge] = {
        "convolutional": FixedEdge.chain(*stages, summary, _build_dropout(0)),
        "flattened": FixedEdge.chain(*_build_encoder(extent), Flatten(), *_build_mlp(0.1)),
        "dense": _build_dense_network(extent, channel_count),
        "rows": _build_sequence_network(extent, channel_count, axis=0),
        "columns": _build_sequence_network(extent, channel_count, axis=1),
    }
    if task.kind is Modality.IMAGE:
        families["axial"] = _build_axial_network(extent, summary)
    if 1 < channel_count <= _MAX_MAPPED_CHANNELS:
        families["per_channel"] = _build_set_network(_build_encoder(extent), "channels")
    tiles = statistics.tile_counts if max(statistics.tile_counts) > 1 else (2,) * len(extent)
    if min(tile_extent := _divide_extent(extent, tiles)) >= _MIN_TILE_SIZE:
        families["per_tile"] = _build_set_network(_build_encoder(tile_extent), "tiles", tiles)
    families["attention"] = _build_attention_network(extent)
    return families


def _build_series_stages(length: int, width: int, *, is_shallow: bool) -> list[Edge]:
    """Return stages that each halve ``length``. Shallow ones begin as one convolution."""
    stride = 1 if length < 48 else 2 if length <= 512 else 4
    length, kernel_size = math.ceil(length / stride), Choice(5, 1, 3, 9)
    edges: list[Edge] = [Conv(_make_width(width), Choice(9, 5, 15), strides=stride)]
    for stage in itertools.count(1):
        if length > _FINAL_SERIES_LENGTH:
            length = math.ceil(length / 2)
            edges.append(_build_pooling(f"down{stage}", (2,)))
        if stage > 2 and length <= _FINAL_SERIES_LENGTH:
            break
        blocks = Conv(kernel_size=kernel_size), Conv(_make_width(2 * width), kernel_size)
        edges.append(Conv(_make_width(2 * width), kernel_size, name=f"entry{stage}"))
        edges.append(_build_cell(f"cell{stage}", *blocks, is_empty=is_shallow))
    return edges


def _build_grid_stages(extent: Extent, *, whiten: bool) -> list[Edge]:
    """Return stages that each widen, halve ``extent`` and refine.

    Widening before the pooling takes twice the time of widening after it, and repays it.
    """
    strides = tuple(1 if size <= 40 else 2 if size <= 96 else 4 for size in extent)
    window, width = tuple(stride + 1 for stride in strides), _make_width(_STAGE_WIDTHS[0])
    # A finer stem uses spare time under a limit on parameters. A coarser one suits a short budget.
    finer = tuple(max(1, stride // 2) for stride in strides)
    coarser = tuple(2 * s if size >= 16 * s else s for s, size in zip(strides, extent, strict=True))
    stride_gene = Choice(*dict.fromkeys([strides, finer, coarser]))
    stem: list[Edge] = [Conv(width, tuple(max(3, size) for size in window), strides=stride_gene)]
    if whiten:
        stem = [Whiten(32, window, strides=stride_gene), Conv(width, Choice(3, 1), name="entry1")]
    return stem + _build_stages(_plan_pooling(_divide_extent(extent, strides)), _STAGE_WIDTHS)


def _build_encoder(extent: Extent) -> list[Edge]:
    """Return a cheap convolutional encoder, for families with a dense head."""
    strides = tuple(1 if size <= 16 else 2 if size <= 48 else 4 for size in extent)
    widths = tuple(width // 2 for width in _STAGE_WIDTHS)
    stem = Conv(_make_width(widths[0]), tuple(max(3, s + 1) for s in strides), strides=strides)
    return [stem, *_build_stages(_plan_pooling(_divide_extent(extent, strides)), widths)]


def _build_stages(pool_sizes: list[Extent], widths: tuple[int, ...]) -> list[Edge]:
    """Return the stages after a stem that has the first of ``widths``."""
    edges: list[Edge] = []
    kernel_size = Choice(3, 1)
    for stage, (width, pool_size) in enumerate(zip(widths, pool_sizes, strict=False), start=1):
        if stage > 1:
            edges.append(Conv(_make_width(width), kernel_size, name=f"entry{stage}"))
        if pool_size:
            edges.append(_build_pooling(f"down{stage}", pool_size))
        blocks = Conv(kernel_size=kernel_size), Conv(_make_width(width), kernel_size)
        edges.append(_build_cell(f"cell{stage}", *blocks))
    return edges


def _build_set_network(encoder: list[Edge], over: str, tiles: int | Extent = 2) -> Edge:
    """Return a network that encodes all parts with shared weights, and then combines them."""
    reduction = Choice("sum", "max", "concatenate")
    shared = Map(FixedEdge.chain(*encoder, GlobalMaxPool()), over, tiles=tiles, reduce=reduction)
    return FixedEdge.chain(shared, *_build_mlp(0))


def _build_dense_network(extent: Extent, channel_count: int) -> Edge:
    return FixedEdge.chain(*_limit_input_size(extent, channel_count), Flatten(), *_build_mlp(0.2))


def _build_sequence_network(extent: Extent, channel_count: int, axis: int) -> Edge:
    """Return a network that convolves along ``axis``, with all other axes as channels."""
    kernel_size = Choice(3, 1, 5)
    blocks = Conv(kernel_size=kernel_size), Conv(dilation_rate=2), Conv(_make_width(96))
    return FixedEdge.chain(
        *_limit_input_size(extent, channel_count),
        AsSequence(axis),
        Conv(_make_width(96), kernel_size, name="entry"),
        _build_cell("cell1", *blocks),
        _build_cell("cell2", *blocks),
        _build_summary("mean"),
        _build_dropout(0.2),
    )


def _build_axial_network(extent: Extent, summary: Edge) -> Edge:
    """Return a network whose kernels span a whole row or column."""
    strides = _divide_extent(extent, (_MAX_TOKEN_GRID_SIZE,) * len(extent))
    window = tuple(stride + (stride > 1) for stride in strides)
    branches = Identity(), Conv(kernel_size=(1, "full")), Conv(kernel_size=("full", 1))
    start = [("input", "output", branch) for branch in branches]
    cells = (
        MutableEdge([*branches, Conv()], start=start, max_vertices=4, name=f"cell{stage}")
        for stage in (1, 2)
    )
    stem, mixer = Conv(_make_width(32), window, strides=strides), Conv(_make_width(64), 1)
    return FixedEdge.chain(stem, *cells, mixer, summary, _build_dropout(0))


def _build_attention_network(extent: Extent) -> Edge:
    """Return a small transformer over patches."""
    patch = _divide_extent(extent, (_MAX_TOKEN_GRID_SIZE,) * len(extent))
    attention = FixedEdge.chain(LayerNormalization(), MultiHeadAttention(4, Choice(16, 8, 32)))
    edges: list[Edge] = [Conv(_make_width(64), patch, strides=patch), PositionFeatures()]
    for stage in 1, 2:
        edges.append(FixedEdge.parallel(Identity(), attention, name=f"attention{stage}"))
        edges.append(_build_cell(f"cell{stage}", Conv(kernel_size=Choice(1, 3))))
    return FixedEdge.chain(*edges, _build_summary("mean"), _build_dropout(0))


def _build_mlp(dropout_rate: float) -> list[Edge]:
    dense = partial(Dense, normalize=True)
    cell = _build_cell("mlp", dense(), dense(_make_width(256)))
    return [dense(_make_width(256), name="mlp_entry"), cell, _build_dropout(dropout_rate)]


def _limit_input_size(extent: Extent, channel_count: int) -> list[Edge]:
    """Return the pooling, if any, that leaves a dense layer an affordable number of inputs."""
    excess = math.prod(extent) * channel_count / _MAX_DENSE_INPUTS
    pool_size = tuple(min(size, math.ceil(excess ** (1 / len(extent)))) for size in extent)
    return [AveragePool(pool_size, padding="same")] if excess > 1 else []


def _plan_pooling(extent: Extent) -> list[Extent]:
    """Return each stage's pool size. A small input gets a first stage with none, for depth."""
    pool_sizes = []
    while max(extent) >= 2 * _FINAL_GRID_SIZE - 1:
        pool_sizes.append(tuple(2 if size >= _FINAL_GRID_SIZE else 1 for size in extent))
        extent = _divide_extent(extent, pool_sizes[-1])
    return pool_sizes if len(pool_sizes) >= _MIN_POOL_COUNT else [(), *pool_sizes]


def _divide_extent(extent: Extent, divisors: Extent) -> Extent:
    return tuple(math.ceil(size / divisor) for size, divisor in zip(extent, divisors, strict=True))


def _build_pooling(name: str, size: Extent) -> Edge:
    options = {"max": MaxPool(size, padding="same"), "average": AveragePool(size, padding="same")}
    return OneOf(options, name=name)


def _build_summary(start: str) -> Edge:
    """Return the reduction over positions. Dropout before it would be averaged away."""
    options = {"mean": GlobalAveragePool(), "max": GlobalMaxPool(), "flat": Flatten()}
    return OneOf(options, start=start, name="summary")


def _build_dropout(start: float, max_rate: float = 0.5) -> Edge:
    return Dropout(FloatRange(0, max_rate, start=start))


def _build_cell(name: str, block: Edge, *alternatives: Edge, is_empty: bool = False) -> Edge:
    """Return a cell that begins as a residual ``block``, or as the skip connection alone."""
    branches = [Identity()] if is_empty else [Identity(), block]
    start = [("input", "output", branch) for branch in branches]
    return MutableEdge([block, *alternatives, Identity()], start=start, max_vertices=5, name=name)


def _make_width(start: int) -> IntRange:
    step = start // 8
    return IntRange(step, 4 * start, step=step, start=start)
