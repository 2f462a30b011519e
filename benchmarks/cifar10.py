"""Run ``examples.cifar10`` in a subprocess, and measure its accuracy, time and memory.

python -m benchmarks.cifar10 --data cifar10.npz -o logs [--time 10m] [--seed N]
"""

import argparse
import contextlib
import sys
import time
from pathlib import Path

import numpy as np
import psutil

import evolution as ev


def get_resident_bytes(process: psutil.Process) -> int:
    """Return the RSS of ``process`` and its descendants. Shared pages count once per process."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True)
    parser.add_argument("-o", "--output", required=True, type=Path)
    options, _ = parser.parse_known_args()
    if options.output.exists():
        parser.error(f"{options.output} exists, and the run would resume from it.")

    start_time, peak_bytes = time.monotonic(), 0
    process = psutil.Popen([sys.executable, "-m", "examples.cifar10", *sys.argv[1:]])
    while process.poll() is None:
        peak_bytes = max(peak_bytes, get_resident_bytes(process))
        time.sleep(0.5)
    seconds = time.monotonic() - start_time
    if process.returncode:
        sys.exit(process.returncode)

    import keras

    with np.load(options.data) as data:
        model = keras.saving.load_model(options.output / "best.keras")
        predicted = model.predict(data["x_test"], batch_size=250, verbose=0).argmax(axis=1)
        accuracy = np.mean(predicted == data["y_test"].ravel())
    networks = {trial.plan.fingerprint for trial in ev.load(options.output).trials}
    print(f"Test accuracy of best.keras  {accuracy:.2%}")
    print(f"Wall clock                   {seconds:.0f} s")
    print(f"Architectures                {len(networks)}")
    print(f"Peak memory, all processes   {peak_bytes / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
