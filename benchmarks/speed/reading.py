"""Times to read, infer, split and fingerprint each input format, up to the start of training."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.speed import Measurement, measure_seconds
from benchmarks.speed._inputs import generate_images, generate_orders, write_orders_csv
from evolution.data.dataset import Dataset
from evolution.data.description import describe_task


def run_benchmarks(output_directory: Path) -> Iterator[Measurement]:
    def measure_preparation(operation, size, path, peer, read):
        return Measurement(
            operation,
            size,
            measure_seconds(partial(prepare_dataset, path)),
            peer,
            measure_seconds(partial(read, path)),
        )

    prepare_dataset(write_orders_csv(output_directory, 1000))  # Warms up the imports.
    csv = "`pandas.read_csv`", pd.read_csv
    for count in 1000, 100_000, 1_000_000:
        yield measure_preparation(
            "Prepare a CSV", f"{count:,} rows", write_orders_csv(output_directory, count), *csv
        )

    path = output_directory / "german.csv"
    generate_orders(100_000).to_csv(
        path, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M", index=False
    )
    read_german_csv = partial(
        pd.read_csv, sep=";", decimal=",", parse_dates=["placed"], dayfirst=True
    )
    yield measure_preparation("Prepare a German CSV", "100,000 rows", path, csv[0], read_german_csv)

    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 5000)).round(3))
    wide.add_prefix("gene ").to_csv(path := output_directory / "wide.csv", index=False)
    yield measure_preparation("Prepare a wide CSV", "500 rows of 5,000", path, *csv)

    generate_orders(1_000_000).to_parquet(path := output_directory / "orders.parquet")
    yield measure_preparation(
        "Prepare Parquet", "1,000,000 rows", path, "`pandas.read_parquet`", pd.read_parquet
    )

    generate_orders(20_000).to_excel(path := output_directory / "orders.xlsx", index=False)
    read_workbook = partial(pd.read_excel, engine="calamine")
    yield measure_preparation(
        "Prepare a workbook", "20,000 rows", path, "`pandas.read_excel`, calamine", read_workbook
    )

    for count in 50_000, 500_000:
        x, y = generate_images(count)
        np.savez(path := output_directory / "pictures.npz", x=x, y=y)
        yield measure_preparation(
            "Prepare an `.npz`", f"{count:,} images", path, "`numpy.load`", load_x
        )
        path.unlink()

    for count, side in (500, 512), (20_000, 32):
        for index, (pixels, label) in enumerate(zip(*generate_images(count), strict=True)):
            (class_directory := output_directory / f"photos-{side}" / str(label)).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(pixels).resize((side, side)).save(class_directory / f"{index}.jpg")
        size = f"{count:,} JPEGs of {side} x {side}"
        yield measure_preparation(
            "Prepare a directory",
            size,
            class_directory.parent,
            "A loop of Pillow's `open`",
            read_images,
        )


def prepare_dataset(path: Path) -> None:
    """Run every step of a search on ``path`` that precedes training."""
    task = (dataset := Dataset(path)).create_task(0)
    task.to_record()
    describe_task(dataset, task)


def load_x(path: Path) -> np.ndarray:
    with np.load(path) as arrays:
        return arrays["x"]


def read_images(output_directory: Path) -> list[np.ndarray]:
    return [np.asarray(Image.open(file)) for file in output_directory.glob("*/*")]
