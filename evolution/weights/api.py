"""``evolve``: argument validation and the set-up of a run."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import keras
import numpy as np
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from evolution.core.budget import Duration
from evolution.core.errors import ParameterError, ParameterTypeError
from evolution.core.validation import check_int, check_keywords
from evolution.data.metrics import BUILT_IN, MetricLike
from evolution.generational.loop import run_generations
from evolution.generational.result import PARAMETER_ALIASES, check_fitness, create_generation_budget
from evolution.monitoring.callbacks import Callback
from evolution.storage.checkpoint import read_run_config, resolve_seed
from evolution.storage.run_directory import MODEL_FILE_NAME, PathLike
from evolution.weights.data import ArrayDataset, match_columns
from evolution.weights.evolver import WeightEvolver
from evolution.weights.keras_model import KerasModel, assign_weights
from evolution.weights.objectives import DataObjective, FitnessObjective, Objective
from evolution.weights.result import Result, get_reported_best
from evolution.weights.storage import MODE, check_same_structure, decode_strategy, encode_config
from evolution.weights.strategies import Strategy

DEFAULT_SIZE = 64
_PARAMETER_ALIASES = PARAMETER_ALIASES | {
    **{name: f"strategy=ES({name}=...)" for name in Strategy.__dataclass_fields__},
    "loss": "metric",
}


def evolve(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    *,
    fitness: Callable[..., float] | None = None,
    metric: MetricLike = None,
    direction: str | None = None,
    validation_data: tuple[Any, Any] | None = None,
    test_data: tuple[Any, Any] | None = None,
    batch_size: int | None = None,
    episodes: int | None = None,
    retests: int | None = None,
    size: int | None = None,
    strategy: Strategy | None = None,
    time_budget: Duration | None = None,
    generations: int | None = None,
    target: float | None = None,
    seed: int | None = None,
    directory: PathLike | None = None,
    callbacks: Iterable[Callback] = (),
    verbose: bool = True,
    **unknown_options: Any,
) -> Result:
    """Evolve the trainable weights of a copy of ``model``, on ``x`` and ``y`` or on ``fitness``.

    On resume, an omitted ``metric``, ``batch_size``, ``retests``, ``size``, ``strategy`` or
    ``seed`` takes the stored value, unless that was a custom metric or strategy.

    Args:
        model: A built Keras model. It is not modified.
        x: The training inputs: an array, or a list or dict of arrays for several inputs.
        y: The training targets, in the same forms. Labels are class indices or one-hot vectors.
        fitness: Instead of ``x`` and ``y``, a function from a ``Network`` to a score.
        metric: ``"log_loss"`` (the default for labels), ``"mse"`` (the default otherwise), or,
            more slowly, another name or an ``evolution.Metric`` as in ``evolution.search``. A plain
            function ``metric(y, outputs)`` gets the raw outputs; several outputs require one.
        direction: ``"maximize"`` or ``"minimize"``. By default ``fitness`` is maximized, and a
            custom metric's direction is inferred from its scores for perfect and constant outputs.
        validation_data: The pair ``(x, y)`` that selects the best weights. The default is 5,000
            training samples.
        test_data: A pair ``(x, y)`` that is only used for ``result.test_score``.
        batch_size: The number of samples on which all members of a generation are scored. The
            default is 32, or the whole training set for a stateful model.
        episodes: For a noisy fitness, the number of calls ``fitness(network, seed)`` that are
            averaged. All members of a generation get the same seeds.
        retests: With ``episodes``, the number of episodes that select the best weights, and of new
            ones that measure their score. The default is 20.
        size: The population size, which is even. The default is 64. Raise it for a closer fit in
            regression, and lower it for a slow ``fitness``.
        strategy: ``ES()`` (the default), ``PBIL()`` or a custom ``Strategy``.
        time_budget: Seconds, a ``timedelta`` or text such as ``"10m"``, in total across resumes.
        generations: The generation limit, in total across resumes. The default is 300 if there is
            no ``time_budget``.
        target: The score at which the run stops. A noisy fitness must reach it on new episodes.
        seed: With ``generations`` and the same initial weights, it makes a run reproducible.
        directory: The run directory, for ``best.keras``, checkpoints and TensorBoard events. The
            same call resumes the run.
        callbacks: Instances of ``evolution.Callback``.
        verbose: Whether to print progress to standard error.
        **unknown_options: Any other keyword raises an error that suggests the nearest option.

    Returns:
        The best weights, a model that has them, and the run's history.

    Raises:
        TypeError: An argument has an invalid type, or an unknown name.
        ValueError: An argument is invalid, or the data does not fit ``model``.
        DirectoryError: ``directory`` is in use, or holds a run with another configuration.
        SearchError: No weights had a finite score.

    Example:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> x = np.linspace(-1, 1, 50)
        >>> evolve(model, x, 3 * x + 1, target=0.01, seed=0, verbose=False).stop_reason.value
        'target'
    """
    budget = create_generation_budget(time_budget, generations)
    option_names = ["x", "y", *(evolve.__kwdefaults__ or ())]
    check_keywords("weights.evolve", unknown_options, option_names, _PARAMETER_ALIASES)
    stored = read_run_config(directory)
    if stored.get("mode") != MODE:  # Opening the directory reports another mode.
        stored = {}
    size, strategy = _resolve_population(size, strategy, stored)
    model_copy = KerasModel(model)

    objective: Objective
    evaluate_on_test_set = None
    if fitness is None:
        if episodes is not None or retests is not None:
            raise ValueError("episodes and retests are for a fitness function, not for x and y.")
        if x is None or y is None:
            raise ValueError("Pass both x and y, or else fitness=function(network) by keyword.")
        if metric is None and any(stored.get("metric") in names for names in BUILT_IN.values()):
            metric = stored["metric"]
        if batch_size is not None:
            batch_size = check_int("batch_size", batch_size, low=1)
        objective = DataObjective(
            model_copy,
            ArrayDataset.from_arrays(model_copy.model, x, y),
            _read_split("validation", model_copy, validation_data, (x, y)),
            metric=metric,
            direction=direction,
            batch_size=batch_size or stored.get("batch_size"),
        )
        if test_set := _read_split("test", model_copy, test_data, (x, y)):
            test_set = objective.encode_dataset(test_set, prefix="test ")
            evaluate_on_test_set = partial(objective.evaluate_weights, test_set)
    elif any(value is not None for value in (x, y, validation_data, test_data, metric, batch_size)):
        raise ValueError(
            "fitness cannot be combined with x, y, validation_data, test_data, metric or "
            "batch_size. To score outputs on data, pass metric=function(y, outputs)."
        )
    else:
        if retests is None and episodes is not None and stored.get("episodes"):
            retests = stored["episodes"]["retests"]
        episode_config = check_fitness(fitness, episodes, retests)
        objective = FitnessObjective(model_copy, fitness, episode_config, direction)

    seed = resolve_seed(seed, directory)
    config = {}
    if directory is not None:
        config = encode_config(model_copy.model, objective, strategy, size, seed)
    if stored:
        check_same_structure(stored, config)
    evolver = WeightEvolver(
        model_copy,
        objective,
        strategy,
        population_size=size,
        seed=seed,
        evaluate_on_test_set=evaluate_on_test_set,
    )
    # The matrix products are small: more threads gain little, and stall on a busy machine.
    with threadpool_limits(1, "blas"):
        totals = run_generations(
            evolver,
            budget,
            problem=config,
            direction=objective.direction,
            target=target,
            retester=evolver,
            directory=directory,
            owns=[MODEL_FILE_NAME],
            callbacks=callbacks,
            verbose=verbose,
        )
    best = get_reported_best(evolver.state.best, totals, objective.name)
    return Result.from_totals(
        totals,
        size,
        directory,
        best=best,
        metric=objective.name,
        direction=objective.direction,
        test_score=evolver.state.test_score,
        seed=seed,
        make_model=partial(assign_weights, model_copy.model, best.weights),
    )


def _resolve_population(
    size: int | None, strategy: Strategy | None, stored: Mapping[str, Any]
) -> tuple[int, Strategy]:
    """Validate ``size`` and ``strategy``, with defaults from the ``stored`` configuration."""
    size = check_int("size", stored.get("size", DEFAULT_SIZE) if size is None else size, low=2)
    if size % 2:
        raise ParameterError("size", f"size must be even for antithetic sampling, got {size}.")
    if strategy is None:
        strategy = decode_strategy(stored)
    if not isinstance(strategy, Strategy):
        message = f"strategy must be a Strategy, such as ES() or PBIL(), got {strategy!r}."
        raise ParameterTypeError("strategy", message)
    if np.shape(strategy.shares(np.zeros(size))) != (size,):
        raise ParameterError("strategy", f"{strategy}.shares must return one number per member.")
    return size, strategy


def _read_split(
    split: str, model: KerasModel, pair: tuple[Any, Any] | None, train: tuple[Any, Any]
) -> ArrayDataset | None:
    """Validate the ``(x, y)`` pair of ``split``, with table columns ordered as in ``train``."""
    if pair is None:
        return None
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ParameterTypeError(f"{split}_data", f"{split}_data must be a pair (x, y).")
    x = match_columns(f"{split} x", pair[0], train[0])
    y = match_columns(f"{split} y", pair[1], train[1])
    return ArrayDataset.from_arrays(model.model, x, y, prefix=f"{split} ")
