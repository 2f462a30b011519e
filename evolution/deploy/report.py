"""The report that ``export`` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from evolution.monitoring.formatting import format_fields


class Scores(NamedTuple):
    """The scores of an exported file and of the Keras model on the same samples.

    Attributes:
        metric: The name of the metric.
        exported: The score of the exported file.
        original: The score of the Keras model.
        size: The number of samples.
        rows: A description of the samples.
    """

    metric: str
    exported: float
    original: float
    size: int
    rows: str


@dataclass(frozen=True)
class Export:
    """The files that ``export`` wrote, and the results of their verification.

    Attributes:
        file: The path of the main file.
        companions: The paths of the auxiliary files, which belong next to ``file``.
        size: The size of ``file`` in bytes.
        int8: Whether the trained layers are quantized to int8.
        takes: A description of the input of ``file``.
        runtime: The runtime in which the files were verified.
        compared: The number and kind of the verification samples.
        difference: The largest absolute difference between an output and the Keras model's.
        changed: The fraction of samples whose predicted label differs; ``None`` for regression.
        latency: Seconds for one sample on one thread; ``None`` unless ONNX or TFLite.
        scores: The scores of the file and of the Keras model; ``None`` without targets.
    """

    file: Path
    companions: tuple[Path, ...]
    size: int
    int8: bool
    takes: str
    runtime: str
    compared: str
    difference: float
    changed: float | None
    latency: float | None
    scores: Scores | None

    def to_dict(self) -> dict[str, Any]:
        """Convert the report to JSON values.

        Returns:
            A dict with one entry for each attribute.
        """
        return vars(self) | {
            "file": str(self.file),
            "companions": [str(path) for path in self.companions],
            "scores": self.scores._asdict() if self.scores else None,
        }

    def __str__(self) -> str:
        fields = {
            "File": f"{self.file} ({self.size:,} bytes{', int8' if self.int8 else ''})",
            "Takes": self.takes,
            "Checked": f"in {self.runtime} on {self.compared}; "
            f"outputs differ by {self.difference:.2g} at most",
        }
        if self.companions:
            fields["File"] += ", with " + " and ".join(path.name for path in self.companions)
        if self.changed is not None:
            fields["Checked"] += f", and {self.changed:.1%} of the predictions"
        if self.latency is not None:
            fields["Latency"] = f"{1000 * self.latency:.3g} ms for one row, on one thread"
        if scores := self.scores:
            fields[scores.metric] = (
                f"{scores.exported:.4g} (the Keras model: {scores.original:.4g}) "
                f"on {scores.size:,} {scores.rows}"
            )
        return format_fields(fields)
