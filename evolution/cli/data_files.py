"""Applies the reading flags to the data and label files of a command line."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from evolution.data.files import read
from evolution.data.inputs import is_table
from evolution.data.normalization import require_column
from evolution.data.paths import DataFile
from evolution.data.type_inference import has_id_name


def create_data_file(path: Path, options: Namespace, *, is_main: bool = True) -> DataFile:
    """Return ``path`` with the reading flags in ``options``. ``--sheet`` needs ``is_main``."""
    return DataFile(
        path,
        sheet=options.sheet if is_main else None,
        decimal=options.decimal,
        encoding=options.encoding,
        image_size=getattr(options, "image_size", None),
    )


def read_labels(options: Namespace) -> dict[str, Any]:
    """Read ``y`` from ``--labels``, with any groups, order and weights columns that flags name."""
    labels = read(options.labels, decimal=options.decimal, encoding=options.encoding).x
    if not is_table(labels):
        return {"y": labels}
    flags = {name: getattr(options, name, None) for name in ("groups", "order", "sample_weight")}
    columns = {
        flag: require_column(flag, name, labels)
        for flag, name in flags.items()
        if isinstance(name, str)
    }
    targets = [require_column("y", name, labels) for name in getattr(options, "target", None) or ()]
    remaining = [name for name in labels if name not in columns.values()]
    targets = targets or [name for name in remaining if not has_id_name(name)] or remaining[-1:]
    return {"y": labels[targets], **{flag: labels[name] for flag, name in columns.items()}}
