"""Times of loading a result and predicting, compared with using the Keras model directly."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import evolution as ev
from benchmarks.speed import Measurement, measure_seconds
from benchmarks.speed._inputs import (
    generate_images,
    generate_orders,
    generate_vectors,
    time_python_process,
    train_run,
    write_orders_csv,
)

_BASELINE_SCRIPT = """
import sys, keras, pandas as pd
table = pd.read_csv(sys.argv[2], parse_dates=["placed"])
table["placed"] = (table.placed - pd.Timestamp(0)) / pd.Timedelta(days=1)
model = keras.saving.load_model(sys.argv[1] + "/best.keras")
columns = {name: table[name].to_numpy() for name in model.input}
table["prediction"] = model.predict(columns, batch_size=4096, verbose=0).argmax(axis=1)
table[["id", "prediction"]].to_csv(sys.stdout, index=False)
"""


def run_benchmarks(output_directory: Path) -> Iterator[Measurement]:
    import keras

    run = train_run(output_directory, "table")
    baseline_seconds = measure_seconds(lambda: keras.saving.load_model(run / "best.keras"))
    yield Measurement(
        "`ev.load(...).model`",
        "a table's",
        measure_seconds(lambda: ev.load(run).model),
        "Keras",
        baseline_seconds,
    )

    inputs = {
        "vectors": generate_vectors(10**6)[0],
        "table": generate_orders(10**6),
        "images": generate_images(10**4)[0],
    }
    for kind, x in inputs.items():
        result = ev.load(train_run(output_directory, kind))
        for batch in x[:1], x:
            size = f"{len(batch):,} rows" if len(batch) > 1 else "1 row"
            baseline = time_keras_predict(
                result.model, result.model_inputs(batch), len(batch), kind
            )
            seconds = measure_seconds(partial(result.predict, batch))
            yield Measurement(f"`result.predict`, {kind}", size, seconds, *baseline)
            if kind == "vectors":
                seconds = measure_seconds(partial(create_fitted_classifier(result).predict, batch))
                yield Measurement(
                    f"`EvolutionClassifier.predict`, {kind}", size, seconds, *baseline
                )

    for count in 10, 1_000_000:
        data = write_orders_csv(output_directory, count)
        seconds = time_python_process("-m", "evolution", "predict", run, data)
        script = (
            "A script of pandas and Keras",
            time_python_process("-c", _BASELINE_SCRIPT, run, data),
        )
        yield Measurement("`evolution predict`, table", f"{count:,} rows", seconds, *script)


def time_keras_predict(model, x, count: int, kind: str) -> tuple[str, float]:
    """Return the name and seconds of the fastest Keras call for ``count`` encoded samples ``x``."""
    if count == 1:
        name, call = "`model.predict_on_batch`", partial(model.predict_on_batch, x)
    else:
        size = 128 if kind == "images" else 4096
        name, call = f"`model.predict`, batches of {size:,}", partial(model.predict, x, size, 0)
    return name, measure_seconds(call)


def create_fitted_classifier(result: ev.Result) -> ev.EvolutionClassifier:
    """Return a classifier with the attributes that ``fit`` would set from ``result``."""
    classifier = ev.EvolutionClassifier()
    classifier.result_, classifier.classes_ = result, np.array(result.classes)
    classifier.n_features_in_ = result.contract.input_shape[0]
    return classifier
