"""The argument parser of the ``evolution`` command and its subcommands."""

import re
from argparse import ArgumentParser, ArgumentTypeError, RawDescriptionHelpFormatter
from pathlib import Path
from typing import Any

_DESCRIPTION = """\
Find a neural network for your data, and get an ordinary Keras model.

  evolution search customers.csv --target churn -o logs --time 5m
  evolution predict logs new.csv > predictions.csv
  evolution export logs model.onnx"""
_EXIT_CODES = """\
exit codes:
  0 success, 1 failure, 2 invalid arguments or input files, 130 interrupted"""
_SEARCH_HELP = """\
Search for a network that predicts DATA's labels, and save it as DIR/best.keras.
What is inferred is printed first, and each part has a flag that overrides it.
Ctrl-C keeps the best model so far. The same command resumes, and a larger
budget extends the search.

  evolution search houses.xlsx --target price --column zip=category -o logs
  evolution search visits.csv --target ill --groups patient --folds 5 -o logs
  evolution search photos/ -o logs --max-file-size 200KB --int8"""
_PREDICT_HELP = """\
Write CSV with a row for each row or image of DATA, in its order: the id columns
or the file name, then "prediction". Columns are matched by name.

  evolution predict logs new.csv --probabilities > predictions.csv"""
_EXPORT_HELP = """\
Write the model as .keras, .onnx, .tflite or .py (plain Keras code), by FILE's
suffix. The file is run, and its outputs compared with the model's.

  evolution export logs model.tflite --int8 --data photos/"""
_DATA_HELP = "a table (.csv, .tsv, .gz, .xlsx, .parquet), arrays (.npz, .npy), or "
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def make_parser() -> ArgumentParser:
    """Return the parser of all subcommands."""
    style: dict[str, Any] = {"formatter_class": RawDescriptionHelpFormatter, "epilog": _EXIT_CODES}
    parser = ArgumentParser("evolution", description=_DESCRIPTION, **style)
    commands = parser.add_subparsers(dest="command", required=True, title="commands")

    def add_command(name: str, summary: str, description: str | None = None) -> ArgumentParser:
        description = description or f"{summary[0].upper()}{summary[1:]}."
        subparser = commands.add_parser(
            name, help=summary, description=description, allow_abbrev=False, **style
        )
        if name != "search":
            subparser.add_argument(
                "directory", metavar="DIR", type=_parse_path, help="a run's directory"
            )
        subparser.add_argument("--json", action="store_true", help="write JSON to standard output")
        subparser.add_argument("--traceback", action="store_true", help="show an error's traceback")
        return subparser

    _add_search_arguments(
        add_command("search", "find and train a network for a file or directory", _SEARCH_HELP)
    )
    _add_predict_arguments(
        add_command("predict", "predict each row of a file, or each image", _PREDICT_HELP)
    )
    add_command("show", "summarize a run of any mode, finished or in progress")
    _add_export_arguments(
        add_command("export", "write the model as Keras, ONNX, TFLite or Python", _EXPORT_HELP)
    )
    add = add_command("report", "write one HTML file about a run of any mode").add_argument
    add("file", metavar="FILE", type=_parse_path, nargs="?", help="default: DIR/report.html")
    return parser


def _add_search_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of ``evolution search`` to ``parser``."""
    parser.usage = "%(prog)s DATA -o DIR [options]"
    add = parser.add_argument
    add(
        "data",
        metavar="DATA",
        type=_parse_path,
        help=_DATA_HELP + "a directory with a subdirectory for each class",
    )
    add("-o", "--output", metavar="DIR", type=_parse_path, required=True, help="the run directory")
    add("-q", "--quiet", action="store_true", help="print no progress")
    add(
        "--start", metavar="FILE", type=_parse_path, help="a trained .keras model to grow or shrink"
    )

    add = parser.add_argument_group("budget").add_argument
    add("--time", help="such as 90s or 1h30m (default: 10m, unless --trials is given)")
    add("--trials", metavar="N", type=int, help="the number of trials")
    add("--seed", metavar="N", type=int, help="with --trials alone, the run is reproducible")
    add(
        "--workers",
        metavar="N",
        type=int,
        help="worker processes (default: based on the hardware)",
    )
    add("--cluster", metavar="ADDRESS", help="train on a running Ray cluster: auto or HOST:PORT")

    add = parser.add_argument_group("task").add_argument
    add(
        "--target",
        metavar="COLUMN",
        action="append",
        help="repeat it for several (default: the last column)",
    )
    add(
        "--labels",
        metavar="FILE",
        type=_parse_path,
        help="the targets and groups, if DATA is a .npy",
    )
    add("--task", help="classification, multilabel or regression")
    add("--kind", help="the modality of an array: vector, signal, image or volume")
    add("--metric", help="accuracy, balanced_accuracy, f1, roc_auc, log_loss; rmse, mse, mae, r2")
    add(
        "--column",
        metavar="NAME=ROLE",
        type=_parse_column_role,
        action="append",
        default=[],
        help="number, category, date, date_dmy, date_mdy, id or ignore; repeat it for several",
    )
    add("--sample-weight", metavar="COLUMN", help="the weight of each row")
    add(
        "--class-weight",
        metavar="LABEL=W",
        action="append",
        help="the weight of a class; repeat it for several, or give 'balanced'",
    )

    group = parser.add_argument_group("validation and test sets (default: split from DATA)")
    add = group.add_argument
    add(
        "--validation",
        metavar="FILE",
        type=_parse_path,
        help="the validation set, for model selection",
    )
    add(
        "--test", metavar="FILE", type=_parse_path, help="the test set, for the final model's score"
    )
    add("--folds", metavar="N", type=int, help="give a cross-validated score, for small data")
    disable: dict[str, Any] = {"action": "store_const", "const": False}
    add = group.add_mutually_exclusive_group().add_argument
    add("--groups", metavar="COLUMN", help="keep rows that share a value on one side of a split")
    add("--no-groups", dest="groups", help="do not infer groups from the data", **disable)
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--order",
        metavar="COLUMN",
        nargs="?",
        const=True,
        help="hold out the latest rows, by this date or number (without COLUMN: the last rows)",
    )
    add("--no-order", dest="order", help="do not infer a time order from the data", **disable)

    add = parser.add_argument_group("model constraints").add_argument
    add("--max-params", metavar="N", type=_parse_quantity, help="such as 50000 or 50k")
    add("--max-flops", metavar="N", type=_parse_quantity, help="per sample, such as 2M")
    add(
        "--max-latency",
        metavar="MS",
        type=_parse_milliseconds,
        help="per sample, on one local thread",
    )
    add(
        "--max-file-size",
        metavar="BYTES",
        type=_parse_quantity,
        help="such as 32KB (32,000) or 32KiB",
    )
    add("--format", choices=["tflite", "onnx"], help="for the last two (default: tflite)")
    add("--int8", action="store_true", help="apply the last two to the quantized file")

    add = _add_reading_arguments(parser).add_argument
    add("--image-size", metavar="N", type=int, help="the longer side (default: at most 64 pixels)")


def _add_predict_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of ``evolution predict`` to ``parser``."""
    add = parser.add_argument
    add(
        "data",
        metavar="DATA",
        type=_parse_path,
        help=_DATA_HELP + "an image or a directory of them",
    )
    add("-o", "--output", metavar="FILE", type=_parse_path, help="default: standard output")
    add("--probabilities", action="store_true", help="add a column for each class")
    add("--keep", metavar="COLUMN", action="append", default=[], help="copy this column too")
    _add_reading_arguments(parser)


def _add_export_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of ``evolution export`` to ``parser``."""
    add = parser.add_argument
    add("file", metavar="FILE", type=_parse_path, help="the file to write")
    add("--trial", metavar="N", type=int, help="one of those that `show` lists (default: the best)")
    add("--int8", action="store_true", help="quantize to 8-bit integers")
    add("--data", type=_parse_path, help="data for calibration, verification and scoring")
    add(
        "--labels",
        metavar="FILE",
        type=_parse_path,
        help="the targets, if --data is a .npy of inputs",
    )
    _add_reading_arguments(parser)


def _add_reading_arguments(parser: ArgumentParser) -> Any:
    """Add the file-reading flags to ``parser``, and return their argument group."""
    group = parser.add_argument_group("reading")
    group.add_argument("--sheet", metavar="NAME", help="default: the largest, by a factor of four")
    group.add_argument("--decimal", metavar="MARK", help="'.' or ',', where 1,234 is ambiguous")
    group.add_argument("--encoding", metavar="NAME", help="such as cp1252 (default: UTF-8)")
    return group


def _parse_path(text: str) -> Path:
    """Return ``text`` as a path, with ``~`` expanded."""
    if not text:
        raise ArgumentTypeError("expected a path, got an empty string")
    return Path(text).expanduser()


def _parse_column_role(text: str) -> tuple[str, str]:
    """Split ``text`` of the form NAME=ROLE at its last equals sign."""
    name, _, value = text.rpartition("=")
    if not name:
        raise ArgumentTypeError(f"expected NAME=ROLE, such as zip=category, got {text!r}")
    return name, value


def _parse_quantity(text: str) -> int:
    """Parse ``text`` as an integer with an optional decimal or binary suffix: 50k, 32KiB."""
    normalized = re.sub(r"[,_](?=\d{3})", "", text.strip().lower())
    if not (match := re.fullmatch(r"(\d+\.?\d*(?:e\d\d?)?) ?([kmg]i?|)b?", normalized)):
        raise ArgumentTypeError(f"expected a number such as 50000, 50k or 1.5M, got {text!r}")
    return round(float(match[1]) * _UNITS[match[2]])


def _parse_milliseconds(text: str) -> float:
    """Parse ``text`` as a duration in milliseconds, with an optional unit: 5, 200us, 1s."""
    if not (match := re.fullmatch(r"(\d*\.?\d+) ?(us|ms|s|)", text.strip().lower())):
        raise ArgumentTypeError(f"expected milliseconds such as 5, 5ms or 200us, got {text!r}")
    return float(match[1]) * {"us": 1e-3, "s": 1e3}.get(match[2], 1)
