"""Search constraints on the size and the latency of the exported file."""

from evolution.core.validation import check_float
from evolution.deploy.conversion import ExportError
from evolution.deploy.formats import DeviceFormat
from evolution.deploy.latency_cache import LatencyCache
from evolution.deploy.size_estimation import compute_size_bound
from evolution.plan.constraints import Violation
from evolution.plan.plan import Plan


class _DeviceConstraint:
    """An upper ``limit``, in ``unit``, on a property of the file exported in ``device_format``."""

    unit: str

    def __init__(self, limit: float, device_format: DeviceFormat) -> None:
        self.limit = check_float(f"{type(self).__name__}'s limit in {self.unit}", limit, low=0)
        self.device_format = device_format
        self._has_converted = False

    def measure_plan(self, plan: Plan) -> float:
        """Return the value for ``plan`` that is compared with ``limit``."""
        raise NotImplementedError

    def __call__(self, plan: Plan) -> Violation | None:
        try:
            value = self.measure_plan(plan)
        except ExportError:
            if not self._has_converted:
                raise  # This is the initial network, and its children have the same layer types.
            rule = f"The count of layers that do not convert to {self.device_format}"
            return Violation(rule, 1, 0)
        self._has_converted = True
        rule = f"{type(self).__name__} ({self.device_format}, in {self.unit})"
        return Violation(rule, value, self.limit) if value > self.limit else None

    def __repr__(self) -> str:
        format, int8 = self.device_format.name, self.device_format.int8
        return f"{type(self).__name__}({self.limit:.12g}, {format=}, {int8=})"


class MaxFileSize(_DeviceConstraint):
    """A constraint on the size of the file that ``export`` writes.

    For a table, it limits the network's file and not the encoder's.

    Args:
        bytes: The maximum file size.
        format: ``"tflite"`` or ``"onnx"``. Export in the same format.
        int8: Whether the limit applies to an int8 TFLite file.

    Raises:
        TypeError: ``bytes`` is not a number.
        ValueError: ``bytes`` is negative, ``format`` is unknown, or it does not support ``int8``.
        ImportError: The format requires a package that is not installed.

    >>> MaxFileSize(32_000, int8=True)
    MaxFileSize(32000, format='tflite', int8=True)
    """

    unit = "bytes"

    def __init__(self, bytes: float, format: str = "tflite", *, int8: bool = False) -> None:
        super().__init__(bytes, DeviceFormat(format, int8))

    def measure_plan(self, plan: Plan) -> float:
        """Return an upper bound on the file size of ``plan`` in bytes."""
        return compute_size_bound(plan, self.device_format)


class MaxLatency(_DeviceConstraint):
    """A constraint on the exported file's latency for one sample, on one thread of this machine.

    For a table, it limits the network's file and not the encoder's.

    Args:
        milliseconds: The maximum latency.
        format: ``"tflite"``, timed in ai-edge-litert, or ``"onnx"``, timed in onnxruntime.
        int8: Whether the limit applies to an int8 TFLite file.

    Raises:
        TypeError: ``milliseconds`` is not a number.
        ValueError: ``milliseconds`` is negative, ``format`` is unknown, or it does not support
            ``int8``.
        ImportError: The format requires a package that is not installed.

    >>> MaxLatency(0.5, "onnx")
    MaxLatency(0.5, format='onnx', int8=False)
    """

    unit = "milliseconds"
    slow = True

    def __init__(self, milliseconds: float, format: str = "tflite", *, int8: bool = False) -> None:
        super().__init__(milliseconds, DeviceFormat(format, int8))
        self._cache = LatencyCache(self.device_format, self.limit)

    def measure_plan(self, plan: Plan) -> float:
        """Return the latency of ``plan`` in milliseconds, or an estimate above the limit."""
        return self._cache.get_latency(plan)
