"""Loads the result of a run of any mode."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evolution.storage.run_directory import PathLike, RunDirectory


def load(directory: PathLike, *, custom_objects: Mapping[str, type] | None = None) -> Any:
    """Load the result of a run, which may be complete, in progress or killed.

    Loading never executes code from the run's files.

    Args:
        directory: The ``directory`` passed to ``search``, ``neat.evolve`` or ``weights.evolve``.
        custom_objects: The custom Keras layer classes of the model, by name.

    Returns:
        The result type of the function that created the run.

    Raises:
        DirectoryError: ``directory`` contains no run, or a layer search with no complete trial.
        FormatError: A file is corrupt, or was written by a newer version of Evolution.
    """
    mode = None
    if not Path(directory).expanduser().is_file():
        with RunDirectory.open_for_reading(directory) as run:
            mode = run.get_value("problem")["mode"]
    # Import only the required mode, because each is slow to import.
    if mode == "neat":
        from evolution import neat

        return neat.load(directory)
    if mode == "weights":
        from evolution import weights

        return weights.load(directory, custom_objects=custom_objects)
    from evolution.layer_search import result

    return result.load(directory, custom_objects=custom_objects)
