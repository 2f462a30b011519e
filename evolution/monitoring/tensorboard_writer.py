"""Writes TensorBoard events without loading TensorFlow."""

import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

TENSORBOARD_DIRECTORY = "tensorboard"


class TensorBoardWriter:
    """Writes the TensorBoard run ``name`` in the run ``directory``. It is a context manager.

    Each instance creates a new event file. TensorBoard reads the events after ``flush``.
    """

    def __init__(self, directory: Path, name: str) -> None:
        event_directory = directory / TENSORBOARD_DIRECTORY / name
        event_directory.mkdir(parents=True, exist_ok=True)
        file = event_directory / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
        self._writer = RecordWriter(file.open("xb"))
        self.write_event(file_version="brain.Event:2")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._writer.close()

    def flush(self) -> None:
        self._writer.flush()

    def write_scalars(self, values: Mapping[str, float], step: int) -> None:
        points = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self.write_event(step=step, summary=Summary(value=points))

    def write_histogram(self, tag: str, values: ArrayLike, step: int, bins: int = 30) -> None:
        counts, edges = np.histogram(np.asarray(values), bins)
        histogram = HistogramProto(
            min=edges[0], max=edges[-1], num=counts.sum(), bucket_limit=edges[1:], bucket=counts
        )
        self.write_event(
            step=step, summary=Summary(value=[Summary.Value(tag=tag, histo=histogram)])
        )

    def write_image(self, tag: str, png: bytes, step: int) -> None:
        width, height = struct.unpack_from(">II", png, 16)
        image = Summary.Image(width=width, height=height, encoded_image_string=png)
        self.write_event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def write_text(self, tag: str, text: str, step: int) -> None:
        """Write ``text`` verbatim. It is indented so that TensorBoard does not parse Markdown."""
        indented = "\n".join(f"    {line}" for line in text.splitlines())
        self.write_event(step=step, summary=text_pb(tag, indented))

    def write_event(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
