"""Pickling of a work function, with its large arrays in buffers that all workers share."""

import io
import mmap
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from numpy.typing import NDArray

WorkFunction = Callable[[Any], Any]

_PICKLE_NAME = "work.pickle"
_MIN_SHARED_BYTES = 1 << 16
_COMPARED_VALUE_COUNT = 256


class WorkerPayload(NamedTuple):
    """A pickle, and the out-of-band buffers of its large arrays."""

    pickled: bytes
    buffers: list[Any]

    @classmethod
    def from_work(cls, work: WorkFunction, *, same_machine: bool) -> WorkerPayload:
        """Pickle ``work``. If ``same_machine``, a memory-mapped array becomes a file reference."""
        buffers = []

        def keep_inline(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _MIN_SHARED_BYTES:
                return True
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        pickler = _Pickler(file := io.BytesIO(), protocol=5, buffer_callback=keep_inline)
        pickler.same_machine = same_machine
        pickler.dump(work)
        return cls(file.getvalue(), buffers)

    @classmethod
    def read_files(cls, directory: Path) -> WorkerPayload:
        """Load the payload in ``directory``, with its buffers memory-mapped."""
        buffers = []
        for path in sorted(directory.glob("*.buffer")):
            with path.open("rb") as file:
                buffers.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return cls((directory / _PICKLE_NAME).read_bytes(), buffers)

    def write_files(self, directory: Path) -> None:
        """Save the payload in ``directory``, which must be private since workers unpickle it."""
        (directory / _PICKLE_NAME).write_bytes(self.pickled)
        for index, buffer in enumerate(self.buffers):
            (directory / f"{index:08}.buffer").write_bytes(buffer)

    def load_work(self) -> WorkFunction:
        """Unpickle the work function."""
        work: WorkFunction = pickle.loads(self.pickled, buffers=self.buffers)
        return work


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    same_machine: bool

    def reducer_override(self, value: Any) -> Any:
        if type(value) not in (np.ndarray, np.memmap):
            return super().reducer_override(value)
        if self.same_machine and (location := _locate_mapped_array(value)):
            return _map_array, location
        # NumPy would put the data of a subclass, or of a non-contiguous view, in the pickle itself.
        return (
            np.asarray(value) if value.flags.forc else np.ascontiguousarray(value)
        ).__reduce_ex__(5)


def _locate_mapped_array(array: NDArray[Any]) -> tuple[Any, ...] | None:
    """Return the arguments of ``_map_array``, or ``None`` if no file has the data of ``array``."""
    base = array
    while isinstance(base.base, np.ndarray):
        base = base.base
    if not (isinstance(base, np.memmap) and base.filename and base.mode != "c" and array.size):
        return None
    offset = base.offset + array.ctypes.data - base.ctypes.data
    indices = np.linspace(0, array.size - 1, _COMPARED_VALUE_COUNT, dtype=np.int64)
    try:  # The file may have been deleted or replaced since it was mapped.
        file = Path(base.filename)
        location = file, file.stat().st_ino, array.shape, array.dtype, offset, array.strides
        is_equal = _map_array(*location).flat[indices].tobytes() == array.flat[indices].tobytes()
    except OSError, TypeError, ValueError:
        return None
    return location if is_equal else None


def _map_array(
    path: Path, inode: int, shape: tuple[int, ...], dtype: Any, offset: int, strides: Any
) -> NDArray[Any]:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise OSError(f"{path} was replaced while its array was in use.")
        # Read-only, since the system may refuse a writable map that is larger than memory.
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.ndarray(shape, dtype, buffer, offset, strides)
