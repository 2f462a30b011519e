"""Print a table of each feature's time, compared with its nearest peer's.

python -m benchmarks.speed [AREA ...] [--cifar10 FILE.npz]
"""

import argparse
import pkgutil
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks import speed

AREAS = [module.name for module in pkgutil.iter_modules(speed.__path__) if module.name[0] != "_"]


def format_duration(seconds: float | None) -> str:
    """Return ``seconds`` to three significant digits with a unit, or ``""`` for ``None``."""
    if seconds is None:
        return ""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def format_row(measurement: speed.Measurement) -> str:
    """Return ``measurement`` as a row of a Markdown table."""
    operation, size, seconds, peer, peer_seconds = measurement
    ratio = f"{float(f'{seconds / peer_seconds:.2g}'):g}" if peer_seconds else ""
    cells = operation, size, format_duration(seconds), peer, format_duration(peer_seconds), ratio
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("areas", metavar="AREA", nargs="*", help=f"default: {' '.join(AREAS)}")
    parser.add_argument("--cifar10", type=Path, metavar="FILE.npz", help="also time that example")
    options = parser.parse_args()
    areas = options.areas or AREAS
    if unknown := set(areas) - set(AREAS):
        parser.error(f"unknown area {min(unknown)}; choose from {', '.join(AREAS)}")
    print("| Operation | Size | Evolution | Baseline | Baseline time | Ratio |")
    print("|---|---|--:|---|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        output_directory = Path(name)
        if options.cifar10:
            (output_directory / "cifar10.npz").symlink_to(options.cifar10.resolve(strict=True))
        for area in areas:
            for measurement in import_module(f"{speed.__name__}.{area}").run_benchmarks(
                output_directory
            ):
                print(format_row(measurement), flush=True)


if __name__ == "__main__":
    main()
