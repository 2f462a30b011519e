"""Search on MNIST under a 32 KB int8 TFLite limit, and score the exported file.

python -m benchmarks.tiny_mnist --data mnist.npz [--seeds 0 1 2] [--time 2m]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import evolution as ev


def measure_accuracy(file: Path, x: np.ndarray, y: np.ndarray) -> float:
    """Return the accuracy of the TFLite ``file`` on ``x`` and ``y``, using only LiteRT."""
    runner = Interpreter(str(file)).get_signature_runner()
    predicted = [runner(input=row)["output"].argmax() for row in x[:, None].astype(np.float32)]
    return float(np.mean(predicted == y.ravel()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="x_train, y_train, x_test and y_test")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--time", default="2m", help="for each seed's search")
    parser.add_argument("--trials", type=int, help="a number of trials, instead of --time")
    parser.add_argument("--bytes", type=int, default=32_000)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    with np.load(options.data) as data:
        x, y, x_test, y_test = (data[k] for k in ("x_train", "y_train", "x_test", "y_test"))

    print("| Seed | int8 file | Keras model | Bytes | Parameters | Trials | Search | Export |")
    print("|---|---|---|---|---|---|---|---|")
    scores = []
    for seed in options.seeds:
        start_time = time.monotonic()
        result = ev.search(
            x,
            y,
            time_budget=None if options.trials else options.time,
            trials=options.trials,
            constraints=[ev.MaxFileSize(options.bytes, int8=True)],
            seed=seed,
            workers=options.workers,
            verbose=False,
        )
        search_end_time = time.monotonic()
        with tempfile.TemporaryDirectory() as directory:
            file = ev.export(result, Path(directory, "model.tflite"), int8=True, data=(x, y)).file
            export_end_time, size = time.monotonic(), file.stat().st_size
            scores.append(measure_accuracy(file, x_test, y_test))
        keras_accuracy = np.mean(result.predict(x_test) == y_test.ravel())
        print(
            f"| {seed} | {scores[-1]:.2%} | {keras_accuracy:.2%} | {size:,} | "
            f"{result.best.param_count:,} | {len(result.trials)} | "
            f"{search_end_time - start_time:.0f} s | {export_end_time - search_end_time:.0f} s |",
            flush=True,
        )
    print(f"\nMean accuracy of the int8 files: {statistics.mean(scores):.2%}")


if __name__ == "__main__":
    main()
