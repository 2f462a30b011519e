"""The entry point ``neat.evolve``."""

import hashlib
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from evolution.core.budget import Duration
from evolution.core.validation import check_choice, check_int, check_keywords
from evolution.generational.loop import run_generations
from evolution.generational.result import PARAMETER_ALIASES, check_fitness, create_generation_budget
from evolution.monitoring.callbacks import Callback
from evolution.neat.evaluation import Fitness, FitnessEvaluator, ParallelEvaluator
from evolution.neat.evolver import BEST_FILE, NeatEvolver
from evolution.neat.genome import Genome
from evolution.neat.gym import GymTask
from evolution.neat.hyper.substrate import Substrate
from evolution.neat.initialization import Start, check_start
from evolution.neat.novelty import Novelty
from evolution.neat.population import DEFAULT_SIZE, Population
from evolution.neat.result import Result
from evolution.neat.settings import Settings, resolve_settings
from evolution.storage.checkpoint import (
    Branch,
    read_run_config,
    resolve_seed,
    resolve_source_directory,
)
from evolution.storage.run_directory import PathLike


def evolve(
    fitness: Fitness,
    *,
    inputs: int | None = None,
    outputs: int | None = None,
    size: int | None = None,
    generations: int | None = None,
    time_budget: Duration | None = None,
    target: float | None = None,
    direction: str = "maximize",
    seed: int | None = None,
    start: Start = "full",
    substrate: Substrate | None = None,
    novelty: Novelty | bool | None = None,
    batch: bool = False,
    workers: int | None = None,
    cluster: str | None = None,
    episodes: int | None = None,
    retests: int | None = None,
    directory: PathLike | None = None,
    keep_every: int | None = None,
    branch: Branch | None = None,
    callbacks: Iterable[Callback] = (),
    verbose: bool = True,
    strategy: type[Population] = Population,
    settings: Settings | None = None,
    **changes: Any,
) -> Result:
    """Evolve the topology and weights of a network that ``fitness`` scores well.

    Args:
        fitness: A function from a ``Network`` to its score. NaN ranks last.
        inputs: The number of inputs. Each neuron has a bias, so no bias input is needed. A
            ``GymTask`` or a substrate supplies it.
        outputs: The number of outputs. A ``GymTask`` or a substrate supplies it.
        size: The number of genomes per generation. The default is 150.
        generations: The maximum number of generations. The default is 300 without ``time_budget``.
        time_budget: Seconds, or text such as ``"10m"``. It is checked after each generation.
        target: The score at which the run stops. A noisy score is confirmed on new episodes.
        direction: ``"maximize"`` or ``"minimize"``. It governs selection, stagnation and
            ``target``.
        seed: The random seed. The same seed gives the same run with any number of workers.
        start: The first generation: ``"full"`` links every input to every output, ``"sparse"`` has
            one link (FS-NEAT), a list such as ``[8, 4]`` has hidden layers of these widths, and a
            genome or ``result.best`` is mutated.
        substrate: For HyperNEAT: evolve CPPNs, and score the networks that they generate on it.
        novelty: ``True`` or a ``Novelty``, to select for novel behavior. ``fitness`` then returns
            ``(score, behavior)``. The score still selects the champion and is compared with
            ``target``.
        batch: Call ``fitness(networks)`` for an array of scores, which is much faster.
        workers: The number of processes that evaluate ``fitness``. The default is 1, or one per CPU
            on a cluster.
        cluster: ``"auto"`` or the address of a running Ray cluster.
        episodes: For a noisy task: call ``fitness(network, seed)`` this many times and take the
            mean. All members of a generation get the same seeds.
        retests: With ``episodes``: the number of new episodes that measure a champion's score. The
            default is 20.
        directory: The run directory. The same call resumes the run, with the values that its
            defaults resolved to when it began.
        keep_every: Retain the checkpoint of every Nth generation in ``directory``.
        branch: Start from a checkpoint of another run, optionally with other settings.
        callbacks: Instances of ``evolution.Callback`` that observe the run and may stop it.
        verbose: Whether to print progress to standard error.
        strategy: A subclass of ``Population`` that overrides steps of the algorithm.
        settings: The hyperparameters.
        **changes: Individual settings, such as ``recurrent=True``, which override ``settings``.

    Returns:
        The champion, the final population and the history.

    Raises:
        TypeError: A keyword is unknown, or ``fitness`` has the wrong signature or return type.
        ValueError: An argument is out of range.
        DirectoryError: ``directory`` is locked, or holds a run with other arguments.
        SearchError: Every score was NaN.

    Example:
        >>> fitness = lambda network: network([1.0])[0]
        >>> result = evolve(fitness, inputs=1, outputs=1, target=0.99, verbose=False)
        >>> result.stop_reason.value
        'target'
    """
    budget = create_generation_budget(time_budget, generations)
    known_names = [*Settings.__dataclass_fields__, *evolve.__annotations__]
    check_keywords("neat.evolve", changes, known_names, PARAMETER_ALIASES)
    stored = _read_stored_defaults(directory, branch)
    if size is None:
        size = stored.get("size", DEFAULT_SIZE)
    stored_noise = stored.get("episodes") or {}
    if episodes is None and isinstance(fitness, GymTask):
        episodes = stored_noise.get("episodes", fitness.episodes)
    if episodes is not None and retests is None:
        retests = stored_noise.get("retests")
    if stored.get("novelty") and (novelty is True or isinstance(novelty, Novelty)):
        novelty = Novelty(**stored["novelty"] | ({} if novelty is True else novelty.given))
    if "settings" in stored:
        settings = Settings.from_dict(stored["settings"]).replace(
            **resolve_settings(settings, {}).given
        )
    noise = check_fitness(fitness, episodes, retests)
    if not (isinstance(strategy, type) and issubclass(strategy, Population)):
        raise TypeError(f"strategy must be a subclass of neat.Population, got {strategy!r}.")
    check_choice("batch", batch, (False, True))
    workers = None if workers is None else check_int("workers", workers, low=1)
    population = strategy(
        *_resolve_shape(inputs, outputs, fitness if isinstance(fitness, GymTask) else substrate),
        size=size,
        start=start,
        direction=direction,
        seed=resolve_seed(seed, directory, branch),
        substrate=substrate,
        novelty=novelty,
        settings=settings,
        **changes,
    )
    problem = population.problem | {
        "start": _describe_start(start),
        "strategy": strategy.__name__,
        "noisy": noise is not None,
        "episodes": None,
    }
    if noise is not None:
        problem["episodes"] = {"episodes": noise.episodes, "retests": noise.retests}
    with ExitStack() as resources:
        evaluator = FitnessEvaluator(
            fitness, batch, substrate, with_behaviors=population.archive is not None
        )
        is_local = cluster is None and workers in (None, 1)
        evaluate = (
            evaluator if is_local else ParallelEvaluator(evaluator, workers, cluster, resources)
        )
        evolver = NeatEvolver(population, evaluate, noise, batch=batch)
        totals = run_generations(
            evolver,
            budget,
            problem=problem,
            direction=population.direction,
            target=target,
            retester=evolver,
            directory=directory,
            owns=[BEST_FILE],
            keep_every=keep_every,
            branch=branch,
            callbacks=callbacks,
            verbose=verbose,
        )
    return Result.from_population(population, evolver.best, totals, directory)


def _read_stored_defaults(directory: PathLike | None, branch: Branch | None) -> dict[str, Any]:
    """Return the stored values that replace the defaults of a resumed or branched run."""
    config = read_run_config(directory)
    if not config and branch is not None:  # A branch inherits only what it cannot change.
        source = read_run_config(resolve_source_directory(branch))
        config = {key: source[key] for key in ("mode", "size", "novelty") if key in source}
    return config if config.get("mode") == "neat" else {}


def _resolve_shape(
    inputs: int | None, outputs: int | None, source: GymTask | Substrate | None
) -> tuple[int, int]:
    """Return ``inputs`` and ``outputs``, taking a missing one from ``source``."""
    if source is not None:
        inputs = source.inputs if inputs is None else inputs
        outputs = source.outputs if outputs is None else outputs
    if inputs is None or outputs is None:
        raise TypeError(
            "Give inputs= and outputs=, the numbers of the network's inputs and outputs."
        )
    return inputs, outputs


def _describe_start(start: Start) -> str:
    """Return the string that identifies ``start`` in the stored configuration."""
    checked_start = check_start(start)
    if isinstance(checked_start, Genome):
        return "genome " + hashlib.sha256(checked_start.to_json().encode()).hexdigest()[:16]
    return (
        checked_start
        if isinstance(checked_start, str)
        else " ".join(map(str, ["layers", *checked_start]))
    )
