"""``search``: from the user's data to a trained Keras model."""

import math
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from evolution.core.budget import Budget, Duration, StopReason
from evolution.core.errors import ParameterError, format_parameter
from evolution.core.random import derive_seed
from evolution.core.validation import check_choice, check_int, check_keywords
from evolution.data.dataset import Dataset
from evolution.data.description import describe_task
from evolution.data.metrics import MetricLike
from evolution.data.task import Task
from evolution.encoding.edge import Edge
from evolution.evolve.study import Strategy
from evolution.execution.hardware import (
    ResourceRequest,
    build_worker_environment,
    count_usable_cores,
)
from evolution.execution.pool import WorkerPool
from evolution.execution.ray_connection import connect_cluster
from evolution.execution.signals import Interrupts
from evolution.layer_search.config import (
    ResolvedSearch,
    SearchConfig,
    load_stored_config,
    resolve_search,
)
from evolution.layer_search.recovery import recover_artifacts
from evolution.layer_search.result import Result
from evolution.layer_search.runner import SearchRunner
from evolution.layer_search.spaces import build_default_space
from evolution.layer_search.storage import (
    FOLDS,
    MODE,
    SCHEMA_FILE,
    WEIGHTS_DIRECTORY,
    SearchStorage,
)
from evolution.layer_search.stored_config import Record
from evolution.monitoring.callbacks import Callback, CallbackList, check_callbacks
from evolution.monitoring.progress import Progress
from evolution.monitoring.search_callbacks import SearchProgressCallback, SearchTensorBoardCallback
from evolution.plan.constraints import Constraint
from evolution.storage.checkpoint import resolve_seed
from evolution.storage.run_directory import MODEL_FILE_NAME, PathLike, RunDirectory
from evolution.train.recipe import Recipe
from evolution.train.service import TrainerService, get_worker_environment

_DEFAULT_TIME_BUDGET = "10m"
_WORKER_BYTES = 2e9
_WORKER_CORES = 4  # Up to this many, cores speed up a lineage more than more workers would.
_MAX_SHARED_CORES = 2
_SMALL_SAMPLE_VALUES, _SMALL_DATASET_VALUES = 4096, 2.5e8
_SMALL_WORKERS_PER_GPU = 4  # A small network's step is mostly Python, and leaves a GPU idle.


def search(
    x: Any,
    y: Any = None,
    *,
    time_budget: Duration | None = None,
    trials: int | None = None,
    directory: PathLike | None = None,
    seed: int | None = None,
    space: Edge | None = None,
    start: Any = None,
    constraints: Iterable[Constraint] = (),
    task: str | None = None,
    kind: str | None = None,
    columns: Mapping[Any, str] | None = None,
    metric: MetricLike = None,
    direction: str | None = None,
    validation_data: Any = None,
    test_data: Any = None,
    groups: Any = None,
    order: Any = None,
    folds: int | None = None,
    sample_weight: Any = None,
    class_weight: Mapping[Any, float] | str | None = None,
    recipe: Recipe | None = None,
    strategy: Strategy | None = None,
    inherit: bool = True,
    workers: int | None = None,
    cluster: str | None = None,
    callbacks: Iterable[Callback] = (),
    verbose: bool = True,
    **unknown_kwargs: Any,
) -> Result:
    """Find and train a neural network that predicts ``y`` from ``x``.

    Args:
        x: An array with one sample per row, a table with named columns, or the path of a CSV,
            Excel, Parquet or ``.npz`` file or of a directory of images.
        y: The labels or target values, or the name of one or several columns of ``x``. By default
            the labels that the file has, or else the table's last column.
        time_budget: Seconds, a ``timedelta``, or text such as ``"1h30m"``. It covers the whole
            call, which always trains at least one model. The default is ten minutes, unless
            ``trials`` is given.
        trials: The maximum number of trials. With both limits, the first one reached ends the
            search. ``ParetoEvolution`` adds up to five, for the final training of its front.
        directory: Where to keep the run and ``best.keras``. The same call with the same directory
            resumes. By default a temporary one.
        seed: The random seed. With a seed and no time budget, a run on one CPU worker repeats
            exactly. By default the stored one, or else a new one.
        space: The search space, which is also the first genome. By default it suits the data.
        start: A trained Keras model, or its ``.keras`` file, to grow or shrink in place of a
            space. A test score then needs ``test_data``.
        constraints: Rules that every network must meet, such as ``MaxParams(50_000)``.
        task: ``"classification"``, ``"multilabel"`` or ``"regression"``. Inferred by default.
        kind: ``"vector"``, ``"signal"``, ``"image"`` or ``"volume"``. Inferred from the shape.
        columns: Maps a table's column names to types, such as ``{"zip": "category"}``. The other
            columns' types are inferred.
        metric: The score that selects the model: a name such as ``"roc_auc"``, a function
            ``(y_true, y_pred)``, a ``Metric`` or a Keras metric. By default it suits the task.
        direction: ``"maximize"`` or ``"minimize"``, for a metric of your own.
        validation_data: The validation set, as a pair ``(x, y)``, a table or a path. By default
            it is held out from ``x``.
        test_data: The test set, in the same forms. It selects nothing.
        groups: A column name, or a value for each sample. A group stays on one side of every
            split. By default groups are inferred where a random split would leak; ``False`` turns
            that off.
        order: A column name, a time for each sample, or ``True`` for the order of the rows. The
            latest samples are held out. By default it is inferred; ``False`` turns that off.
        folds: The number of cross-validation folds. Each gets a whole search of its own, and all
            share ``time_budget``.
        sample_weight: A column name, or a weight for each sample.
        class_weight: Maps labels to weights, or is ``"balanced"``.
        recipe: How each network is trained. By default ``Recipe()``.
        strategy: Proposes the trials. By default ``AgingEvolution()``.
        inherit: Whether a child starts from its parent's weights.
        workers: The number of processes that train at once. They divide the cores and GPUs.
        cluster: ``"auto"``, or the address of a running Ray cluster.
        callbacks: Instances of ``Callback``, which observe the search and may stop it. The
            searches of folds do not call them.
        verbose: Whether to print progress and a summary on standard error.
        **unknown_kwargs: Any other keyword raises a ``TypeError`` that suggests the nearest name.

    Returns:
        The ``Result``, with the Keras ``model``, ``predict`` and the ``test_score``.

    Raises:
        ValueError: If the data or an argument is invalid or ambiguous. No training has begun.
        TypeError: If an argument has the wrong type.
        ConstraintError: If no network of ``space`` is found that meets ``constraints``.
        DirectoryError: If ``directory`` is in use, or holds a run with other data or arguments.
        SearchError: If every trial failed.
    """
    check_keywords("search", unknown_kwargs, search.__kwdefaults__ or ())
    if time_budget is None and trials is None:
        time_budget = _DEFAULT_TIME_BUDGET
    budget = Budget(time_budget, trials)
    recipe = Recipe() if recipe is None else recipe
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a Recipe(...), got {recipe!r}.")
    check_choice("inherit", inherit, (True, False))
    callbacks = check_callbacks(callbacks)
    workers = None if workers is None else check_int("workers", workers, low=1)
    if seed is not None and not (budget.seconds or cluster):
        workers = workers or 1  # With more, which trial ends first would change the run.
    seed = resolve_seed(seed, directory)
    path = None if directory is None else Path(directory).expanduser().absolute()
    stored = load_stored_config(path)
    fold_count = 0 if folds is None else check_int("folds", folds, low=2)
    if fold_count and start is not None and not stored:
        raise ParameterError(
            "folds",
            f"The model in {format_parameter('start')} may have been trained on every fold. Pass "
            f"{format_parameter('test_data')} in place of {format_parameter('folds')}.",
        )
    with connect_cluster(cluster) as connection:
        with Progress(budget, verbose=verbose) as progress:
            progress.update_status(0, "reading the data")
            dataset = Dataset(
                x,
                y,
                task=task,
                kind=kind,
                columns=columns,
                metric=metric,
                direction=direction,
                validation_data=validation_data,
                test_data=test_data,
                groups=groups,
                order=order,
                sample_weight=sample_weight,
                class_weight=class_weight,
                stored=stored,
            )
            main_task = dataset.create_task(derive_seed(seed, "split"))
            fold_searches = _prepare_folds(dataset, fold_count, seed, path)
        if budget.seconds:
            budget.seconds /= fold_count + 1
        config = SearchConfig(
            seed=seed,
            space=space,
            model=_read_start_model(start, space, inherit),
            # An iterator would be empty for the second fold.
            constraints=list(constraints) if isinstance(constraints, Iterator) else constraints,
            recipe=recipe,
            strategy=strategy,
            inherit=inherit,
            workers=workers,
            cluster=connection,
            callbacks=callbacks,
            verbose=verbose,
        )
        temporary = None
        if path is None:
            temporary = tempfile.TemporaryDirectory(prefix="evolution-")
            path = Path(temporary.name)
        resolved = resolve_search(config, main_task, path, stored)
        with _keep_run_on_exit(temporary), _open_store(path, resolved, budget) as store:
            heading = describe_task(dataset, main_task)
            _run_search(config, resolved, store, budget, heading, use_tensorboard=not temporary)
            if store.state.stop_reason not in (StopReason.INTERRUPTED, StopReason.CALLBACK):
                _cross_validate(replace(config, callbacks=()), fold_searches, budget, store)
            result = Result(store, resolved.custom_objects, temporary_directory=temporary)
    Progress(budget, verbose=verbose).log_message(str(result))
    return result


def get_default_space(x: Any, y: Any = None, **data_options: Any) -> Edge:
    """Return the search space that ``search`` would use, to print, edit and pass as ``space``.

    Args:
        x: The inputs, as for ``search``.
        y: The targets, as for ``search``.
        **data_options: Options of ``search`` that describe the data, such as ``task`` and ``kind``.

    Returns:
        For tables and vectors, one network. Otherwise a ``OneOf`` of architecture families, in the
        order in which a search tries them. ``space.choose(label)`` puts another one first.

    Raises:
        ValueError: If the data is invalid or ambiguous.

    Example:
        >>> import numpy as np
        >>> images = np.random.default_rng(0).random((100, 12, 12, 1))
        >>> get_default_space(images, np.arange(100) % 2).labels[:3]
        ('convolutional', 'rows', 'dense')
    """
    return build_default_space(Dataset(x, y, **data_options).create_task(0))


def estimate_worker_resources(
    task: Task, budget: Budget, *, has_start_model: bool
) -> ResourceRequest:
    """Return the memory, cores and share of a GPU that each worker needs for ``task``."""
    sample_values = math.prod(task.contract.input_shape)
    is_small = (
        sample_values <= _SMALL_SAMPLE_VALUES
        and sample_values * task.train.size <= _SMALL_DATASET_VALUES
        and not has_start_model
    )
    workers_per_gpu = _SMALL_WORKERS_PER_GPU if is_small else 1
    return ResourceRequest(_WORKER_BYTES, _WORKER_CORES, workers_per_gpu, budget.count or math.inf)


@contextmanager
def _open_store(
    directory: Path, resolved: ResolvedSearch, budget: Budget
) -> Iterator[SearchStorage]:
    """Lock ``directory``, and begin or resume the run in it."""
    own_files = [MODEL_FILE_NAME, SCHEMA_FILE, WEIGHTS_DIRECTORY]
    with RunDirectory.open_for_writing(directory, {"mode": MODE}, own_files) as run:
        store = SearchStorage(run, budget)
        store.begin_run(resolved.record, len(resolved.study.trials))
        recover_artifacts(store, resolved.study)
        budget.add_elapsed(store.state.seconds)
        store.state.baseline_score = resolved.task.compute_baseline_score(resolved.task.test)
        store.state.cost = resolved.study.cost
        yield store


def _run_search(
    config: SearchConfig,
    resolved: ResolvedSearch,
    store: SearchStorage,
    budget: Budget,
    heading: str,
    *,
    use_tensorboard: bool = False,
) -> None:
    """Start the workers and a ``SearchRunner``, unless the stored run has used ``budget``."""
    task, start, study, state = resolved.task, resolved.start, resolved.study, store.state
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(budget, verbose=config.verbose))
        progress.log_message(heading)
        if start:
            progress.log_message(start.describe_import(study.start.plan))
        if state.is_complete and state.completion and not state.completion.is_extended_by(budget):
            return
        callbacks: list[Callback] = [SearchProgressCallback(progress, task.scorer.name)]
        if use_tensorboard:
            choice_names = list(study.start.genome.choices)
            writer = SearchTensorBoardCallback(store.path, budget, task.scorer.name, choice_names)
            callbacks.append(stack.enter_context(writer))
        multipliers = start.compute_learning_rate_multipliers(study.start.plan) if start else {}
        interrupts = stack.enter_context(Interrupts())
        # Each worker of a small machine may use every core, so final training needs no restart.
        shares_cores = (
            config.cluster is None and (cores := count_usable_cores()) <= _MAX_SHARED_CORES
        )
        environment = build_worker_environment(threads=cores) if shares_cores else {}
        pool = WorkerPool(
            TrainerService(task, resolved.recipe, multipliers),
            config.workers,
            env=environment | get_worker_environment(),
            needs=estimate_worker_resources(task, budget, has_start_model=start is not None),
            cluster=config.cluster,
        )
        SearchRunner(
            resolved,
            budget=budget,
            store=store,
            pool=stack.enter_context(pool),
            interrupts=interrupts,
            callbacks=CallbackList([*callbacks, *config.callbacks]),
            log=progress.log_message,
            shares_cores=shares_cores,
        ).run_search()


def _get_fold_directory(directory: Path, index: int, fold_count: int) -> Path:
    return directory / FOLDS / f"{index + 1}-of-{fold_count}"


def _prepare_folds(
    dataset: Dataset, fold_count: int, seed: int, directory: Path | None
) -> list[tuple[Task, Record | None]]:
    """Return the task of each fold, with its stored configuration if it has begun."""
    if not fold_count:
        return []
    records = [
        load_stored_config(directory and _get_fold_directory(directory, index, fold_count))
        for index in range(fold_count)
    ]
    tasks = dataset.create_fold_tasks(fold_count, derive_seed(seed, "folds"), records)
    return list(zip(tasks, records, strict=True))


def _cross_validate(
    config: SearchConfig,
    folds: list[tuple[Task, Record | None]],
    budget: Budget,
    store: SearchStorage,
) -> None:
    """Run a whole search for each fold, since selecting a network biases its score."""
    scores: list[float] = []
    for index, (task, stored) in enumerate(folds):
        directory = _get_fold_directory(store.path, index, len(folds))
        fold_budget = Budget(budget.seconds, budget.count)
        resolved = resolve_search(config, task, directory, stored)
        with _open_store(directory, resolved, fold_budget) as fold_store:
            heading, state = f"Fold {index + 1} of {len(folds)}.", fold_store.state
            with suppress(KeyboardInterrupt):
                _run_search(config, resolved, fold_store, fold_budget, heading)
        if not (state.best_model and state.best_model.test):  # The same call resumes from here.
            store.state.stop_reason = state.stop_reason or StopReason.INTERRUPTED
            return
        scores.append(state.best_model.test.score)
    if scores:
        store.save_fold_scores(scores)


@contextmanager
def _keep_run_on_exit(temporary: tempfile.TemporaryDirectory[str] | None) -> Iterator[None]:
    """Save a temporary run's model from deletion if a signal such as SIGTERM ends the program."""
    try:
        yield
    except SystemExit:
        if temporary and Path(temporary.name, MODEL_FILE_NAME).exists():
            retained_directory = Path(temporary.name).rename(f"{temporary.name}-interrupted")
            print(
                f"The best model so far is {retained_directory / MODEL_FILE_NAME}", file=sys.stderr
            )
        raise


def _read_start_model(start: Any, space: Edge | None, inherit: bool) -> Any:
    if start is None:
        return None
    if space is not None or not inherit:
        other = "inherit=False" if space is None else "space"
        raise ValueError(f"start brings its own space and weights, so leave out {other}.")
    from evolution.model_import.reading import read_model

    return read_model(start)
