"""Detect rows that are overlapping windows of a longer recording."""

import math
from typing import NamedTuple

import numpy as np

from evolution.data.duplicates import hash_rows
from evolution.data.inputs import Array, iterate_chunks

_PREFIX_VALUE_COUNT = 16
_SAMPLE_ROW_COUNT = 64
_MIN_LINKED_FRACTION = 0.2
_MIN_EXCESS_OVER_CHANCE = 10


class Windows(NamedTuple):
    """The position of each row in the recording that it was cut from.

    Attributes:
        recordings: The recording index of each row.
        starts: The start of each row, on an axis on which the recordings do not overlap.
        length: The number of steps in a row.
    """

    recordings: Array
    starts: Array
    length: int


def detect_stride(x: Array) -> int | None:
    """Return the stride at which the rows of ``x`` overlap along axis 1, or ``None``."""
    if x.shape[1] < 3:
        return None
    rows = np.random.default_rng(0).permutation(len(x))[:_SAMPLE_ROW_COUNT]
    offsets = _link_windows(x[rows], x, stride=1)[1]
    if (link_count := np.count_nonzero(offsets)) < _MIN_LINKED_FRACTION * len(rows):
        return None
    # Coarse values also match by chance, and then they match the reversed rows as often.
    chance_count = np.count_nonzero(_link_windows(x[rows], x[:, ::-1], stride=1)[1])
    if link_count < _MIN_EXCESS_OVER_CHANCE * (chance_count + 1):
        return None
    return int(np.gcd.reduce(offsets))


def locate_windows(x: Array, stride: int) -> Windows:
    """Chain the rows of ``x``, which start a multiple of ``stride`` apart, into recordings."""
    successors, distances = _link_windows(x, x, stride)
    rows, is_last = np.arange(len(x)), distances == 0
    last_rows = np.where(is_last, rows, successors)
    for _ in range(len(x).bit_length()):  # Pointer doubling.
        distances, last_rows = distances + distances[last_rows], last_rows[last_rows]
    is_cyclic = ~is_last[last_rows]  # An exactly periodic signal has no last window.
    last_rows[is_cyclic], distances[is_cyclic] = rows[is_cyclic], 0
    spacing = distances.max() + x.shape[1]
    return Windows(last_rows, last_rows * spacing - distances, x.shape[1])


def _link_windows(windows: Array, candidates: Array, stride: int) -> tuple[Array, Array]:
    """Find for each of ``windows`` the nearest of ``candidates`` that starts inside it.

    Returns:
        The index of that candidate, and the offset at which it starts, which is 0 for none.
    """
    length = windows.shape[1]
    prefix_length = max(2, min(length // 4, math.ceil(_PREFIX_VALUE_COUNT / windows[0, 0].size)))
    prefix_keys = hash_rows(candidates[:, :prefix_length])
    key_order = np.argsort(prefix_keys, kind="stable")
    sorted_keys = prefix_keys[key_order]
    successors, offsets = np.zeros((2, len(windows)), int)
    starts = np.arange(stride, length - prefix_length + 1, stride)

    segments = np.lib.stride_tricks.sliding_window_view(windows, prefix_length, axis=1)
    segments = np.moveaxis(segments[:, stride::stride], -1, 2)  # Window, start, step, channels.
    for chunk in iterate_chunks(segments):
        part = segments[chunk]
        keys = hash_rows(part.reshape(-1, *part.shape[2:])).reshape(part.shape[:2])
        indices = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
        varies = (part != part[:, :, :1]).reshape(*keys.shape, -1).any(axis=2)
        for row, matches in enumerate(varies & (sorted_keys[indices] == keys)):
            index = chunk.start + row
            for start, candidate in zip(
                starts[matches], key_order[indices[row, matches]], strict=True
            ):
                if np.array_equal(windows[index, start:], candidates[candidate, :-start]):
                    successors[index], offsets[index] = candidate, start
                    break
    return successors, offsets
