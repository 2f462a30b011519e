"""The device formats (ONNX, TFLite and int8 TFLite): conversion, loading and latency."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from evolution.core.errors import ParameterError, format_parameter
from evolution.core.validation import check_choice
from evolution.data.inputs import Array
from evolution.deploy.conversion import require_packages, suppress_output, wrap_conversion
from evolution.plan.plan import Plan

if TYPE_CHECKING:
    import keras

PredictFunction = Callable[[Array], Array]

RUNTIMES = {"tflite": "ai-edge-litert", "onnx": "onnxruntime"}

_ROUND_COUNT = 5
_ROUND_SECONDS = 0.02
_MIN_CALLS_PER_ROUND = 3


@dataclass(frozen=True)
class DeviceFormat:
    """A file format for inference on a device. ``name`` is a key of ``RUNTIMES``."""

    name: str
    int8: bool = False

    def __post_init__(self) -> None:
        check_choice("format", self.name, RUNTIMES)
        check_int8(self.int8, self.name)
        require_packages(self.name)

    def __str__(self) -> str:
        return f"int8 {self.name}" if self.int8 else self.name

    def convert_model(self, model: "keras.Model", calibration_inputs: Array | None = None) -> bytes:
        """Return the file content for ``model``. Only int8 uses ``calibration_inputs``."""
        with wrap_conversion(self.name):
            if self.int8:
                return bytes(self._exporter.convert_model(model, calibration_inputs))
            return bytes(self._exporter.convert_model(model))

    def load_model(self, content: bytes) -> PredictFunction:
        """Load ``content`` in the format's runtime, and return a function of an input batch."""
        with wrap_conversion(self.name):
            predict: PredictFunction = self._exporter.load_model(content)
            return predict

    def convert_plan(self, plan: Plan) -> bytes:
        """Convert ``plan`` with random weights. Size and latency equal the trained model's."""
        from evolution.train.model import build

        rng = np.random.default_rng(0)
        with wrap_conversion(self.name):
            model = build(plan)
            # The converters would drop or deduplicate weights initialized to zeros or ones.
            for layer in model.layers:
                for weight in layer.weights:
                    if weight.ndim == 1 and weight.dtype == "float32":
                        weight.assign(rng.uniform(0.5, 1, weight.shape))
                getattr(layer, "finalize_state", lambda: None)()
        return self.convert_model(model, rng.random((4, *plan.input_shape), np.float32))

    @property
    def _exporter(self) -> Any:
        """The format's module, imported on demand because it loads TensorFlow."""
        return import_module(f"evolution.deploy.{self.name}_export")


def check_int8(int8: bool, format: str) -> None:
    """Raise ``ValueError`` unless ``int8`` is a boolean that ``format`` supports."""
    check_choice("int8", int8, (False, True))
    if int8 and format != "tflite":
        raise ParameterError(
            "int8", f"{format_parameter('int8')} requires the tflite format, got {format}."
        )


def measure_latency(predict: PredictFunction, sample: Array) -> float:
    """Return the median seconds of ``predict(sample)`` in the fastest of several rounds.

    Timing noise is additive, so the fastest round is the best estimate.
    """
    medians = []
    with suppress_output():
        for _ in range(_ROUND_COUNT):
            times = [time.perf_counter()]
            while len(times) <= _MIN_CALLS_PER_ROUND or times[-1] - times[0] < _ROUND_SECONDS:
                predict(sample)
                times.append(time.perf_counter())
            medians.append(statistics.median(np.diff(times).tolist()))
    return float(min(medians))
