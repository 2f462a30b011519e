"""Export times, including verification, compared with Keras exports, which do not verify."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import evolution as ev
from benchmarks.speed import Measurement, measure_seconds
from benchmarks.speed._inputs import generate_images, train_run
from evolution.deploy.conversion import suppress_output


def run_benchmarks(output_directory: Path) -> Iterator[Measurement]:
    images, table = (ev.load(train_run(output_directory, kind)) for kind in ("images", "table"))
    model, size = images.model, f"images, {images.best.param_count:,} parameters"
    images.predict(generate_images(1)[0])  # Keras exports only a model that has been called.
    peers = {
        "keras": ("`model.save`", model.save),
        "py": None,
        "onnx": ("`model.export`", partial(model.export, format="onnx")),
        "tflite": ("`model.export`", partial(model.export, format="litert")),
    }
    for suffix, peer in peers.items():
        file = output_directory / f"model.{suffix}"
        table_file = output_directory / f"table.{suffix}"
        ev.export(table, table_file)  # Warms up the imports.
        if peer:
            with suppress_output():
                peer = (
                    peer[0],
                    measure_seconds(
                        partial(peer[1], str(output_directory / f"bare.{suffix}")), max_repeats=2
                    ),
                )
        seconds = measure_seconds(partial(ev.export, images, file), max_repeats=2)
        yield Measurement(f"Export `.{suffix}`", size, seconds, *peer or ())
        yield Measurement(
            f"Export `.{suffix}`",
            "a table",
            measure_seconds(partial(ev.export, table, table_file), max_repeats=1),
        )
    int8 = partial(ev.export, images, file, int8=True, data=generate_images(5000))
    yield Measurement("Export int8 `.tflite`, and score it", size, measure_seconds(int8))
