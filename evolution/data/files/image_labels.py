"""Derives class labels and the test split from the directories that contain images."""

import re
import unicodedata
from collections import Counter, defaultdict
from enum import Enum
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from evolution.core.errors import FormatError, format_argument


class _Split(Enum):
    """A data split. The value is a regular expression for a word in its directory's name."""

    TRAIN = "train|training"
    VALIDATION = "val|valid|validation|dev"
    TEST = "test|testing|eval|evaluation|holdout"


class LabeledImages(NamedTuple):
    """Labels by relative path for training and testing, and descriptions of skipped directories."""

    train: dict[Path, str]
    test: dict[Path, str]
    skipped: tuple[str, ...] = ()


def label_images(root: Path, paths: list[Path]) -> LabeledImages:
    """Label ``paths``, which are relative to ``root``, by their class directories.

    The layout is ``class/``, ``split/class/`` or ``class/split/``, where the latter two may be
    inside one wrapper directory.

    Raises:
        FormatError: If a training image has no class directory, or the layout is ambiguous.
    """
    # Extracting an archive often repeats a directory: train/train/cat.
    parents = {path: [name for name, _ in groupby(path.parts[:-1])] for path in paths}
    has_wrapper = len({path.parts[0] for path in paths}) == 1
    layouts = [(0, 1), (1, 2), (2, 1), (1, 0)] if has_wrapper else [(0, 1), (1, 0)]
    for split_depth, class_depth in layouts:
        labels_by_split: defaultdict[str, dict[Path, str]] = defaultdict(dict)
        for path, names in parents.items():
            labels_by_split[_get_name(names, split_depth)][path] = _get_name(names, class_depth)
        if _is_split_layout(labels_by_split, is_split_first=split_depth < class_depth):
            return _assign_splits(root, labels_by_split)
    labels = {path: _get_name(names, 0) for path, names in parents.items()}
    _check_labels(root, labels)
    _check_class_depth(root, list(parents.values()))
    return LabeledImages(labels, {})


def _get_name(names: list[str], depth: int) -> str:
    """Return the directory name at ``depth`` in NFC form, or an empty string if there is none."""
    return unicodedata.normalize("NFC", names[depth]) if depth < len(names) else ""


def _parse_split(name: str) -> _Split | None:
    """Return the split that a directory ``name`` such as ``training_set`` or ``Test2`` denotes."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    pattern = r"(?<![a-z])({})(set|data|images)?(?![a-z])"
    return next((split for split in _Split if re.search(pattern.format(split.value), words)), None)


def _is_split_layout(labels_by_split: dict[str, dict[Path, str]], *, is_split_first: bool) -> bool:
    """Return whether the keys of ``labels_by_split`` are splits. A class can be named ``train``."""
    splits = {name: _parse_split(name) for name in labels_by_split if name or not is_split_first}
    train_names = [name for name, split in splits.items() if split is _Split.TRAIN]
    if not train_names:
        return False
    has_classes = any(label for name in train_names for label in labels_by_split[name].values())
    has_held_out = bool({_Split.VALIDATION, _Split.TEST} & set(splits.values()))
    if None not in splits.values():
        return has_classes or has_held_out
    return is_split_first and has_classes and has_held_out


def _assign_splits(root: Path, labels_by_split: dict[str, dict[Path, str]]) -> LabeledImages:
    """Merge the directories of each split, and skip held-out directories that have no labels."""
    splits = {name: _parse_split(name) for name in labels_by_split}
    train_names = [name for name, split in splits.items() if split is _Split.TRAIN]
    classes = {label for name in train_names for label in labels_by_split[name].values()}
    skipped = []
    for name, labels in labels_by_split.items():
        distinct = set(labels.values())
        if name and name not in train_names and len(distinct) == 1 and not distinct & classes:
            skipped.append(f"{name}/ ({len(labels):,} images without a known class)")
            del splits[name]
            continue
        _check_labels(root, labels)
        if splits[name] is None:
            raise FormatError(
                f"{root / next(iter(labels))} is in {name!r}, which is not a training, validation "
                "or test directory. Rename that directory, or move it."
            )
    held_out = _Split.TEST if _Split.TEST in splits.values() else _Split.VALIDATION
    result = LabeledImages({}, {}, tuple(skipped))
    for name, split in splits.items():
        (result.test if split is held_out else result.train).update(labels_by_split[name])
    return result


def _check_labels(root: Path, labels: dict[Path, str]) -> None:
    """Raise if a path in ``labels`` has no class directory."""
    for path, label in labels.items():
        if not label:
            raise FormatError(
                f"{root / path} is in no class directory. Move it into one, or out of {root}."
            )


def _check_class_depth(root: Path, parents: list[list[str]]) -> None:
    """Raise if the classes could be the second level: all top directories repeat its names."""
    if any(len(names) < 2 for names in parents):
        return
    pairs = {(names[0], names[1]) for names in parents}
    top_names = sorted({top_name for top_name, _ in pairs})
    counts = Counter(name for _, name in pairs)
    shared_names = sorted(name for name, count in counts.items() if count == len(top_names))
    if len(top_names) > 1 and len(shared_names) > 1 and 2 * len(shared_names) > len(counts):
        raise FormatError(
            f"The classes in {root} could be {top_names[:5]} or {shared_names[:5]}. For the "
            "former, move the images directly into those directories. For the latter, pass "
            f"{root / top_names[0]} as the data and {root / top_names[1]} as "
            f"{format_argument('test_data')}, or name the directories train and test."
        )
