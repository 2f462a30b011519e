"""Evaluates the user's fitness function on a generation, locally or in worker processes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from evolution.neat.activations import ActivationRegistryState
from evolution.neat.genome import Networks
from evolution.neat.hyper.decoding import decode_networks
from evolution.neat.hyper.substrate import Substrate
from evolution.neat.kernels.genes import Floats, Genomes
from evolution.neat.novelty import check_behaviors
from evolution.neat.ranking import check_scores

if TYPE_CHECKING:
    from evolution.execution.pool import WorkerPool

Fitness = Callable[..., Any]

_JOBS_PER_WORKER = 4  # Balances the load when episode lengths vary.


class EvaluationJob(NamedTuple):
    """The genomes to evaluate and, for a noisy fitness, the seeds of their episodes."""

    genomes: Genomes
    recurrent: bool
    episodes: Sequence[int] | None = None
    mean: bool = True  # If False, the job has one genome, and the result has a row per episode.


@dataclass(frozen=True)
class FitnessEvaluator:
    """Returns one score per network, averaged over the job's episodes.

    If ``with_behaviors`` is true, it returns one row per network: the score, then the behavior.
    """

    fitness: Fitness
    batch: bool
    substrate: Substrate | None = None
    with_behaviors: bool = False
    activations: ActivationRegistryState = field(default_factory=ActivationRegistryState)

    def __call__(self, job: EvaluationJob) -> Floats:
        groups = decode_networks(job.genomes, job.recurrent, self.substrate)
        # Unlike a loop variable, map releases each group before the next is decoded.
        return np.concatenate(list(map(partial(self._evaluate_episodes, job), groups)))

    def _evaluate_episodes(self, job: EvaluationJob, networks: Networks) -> Floats:
        if job.episodes is None:
            return self._call_fitness(networks)
        create_networks = partial(Networks.from_arrays, networks.genomes, networks.recurrent)
        return _combine_episodes(
            [self._call_fitness(create_networks(), seed) for seed in job.episodes], job
        )

    def _call_fitness(self, networks: Networks, *episode: int) -> Floats:
        size, check = len(networks), check_scores if self.batch else _check_scalar_scores
        if self.batch:
            returned = self.fitness(networks, *episode)
        else:
            returned = [self.fitness(network, *episode) for network in networks]
        if not self.with_behaviors:
            return check(returned, size)
        pair = (
            _check_pair(returned) if self.batch else zip(*map(_check_pair, returned), strict=True)
        )
        scores, behaviors = pair
        return np.column_stack([check(scores, size), check_behaviors(behaviors, size)])


class ParallelEvaluator:
    """Splits a job among workers, which start on first use and stop with ``resources``."""

    def __init__(
        self,
        evaluator: FitnessEvaluator,
        count: int | None,
        cluster: str | None,
        resources: ExitStack,
    ) -> None:
        from evolution.execution.ray_connection import connect_cluster  # Slow to import.

        self._evaluator, self._count, self._resources = evaluator, count, resources
        self._cluster = resources.enter_context(connect_cluster(cluster))

    @cached_property
    def _workers(self) -> "WorkerPool":
        from evolution.execution.pool import WorkerPool

        workers = WorkerPool(self._evaluator, self._count, cluster=self._cluster)
        return self._resources.enter_context(workers)

    def __call__(self, job: EvaluationJob) -> Floats:
        size = job.genomes.size
        if size == 1 and job.episodes:  # A retest is split by episode.
            jobs = (job._replace(episodes=[seed]) for seed in job.episodes)
            return _combine_episodes(self._workers.map(jobs), job)
        chunks = np.array_split(np.arange(size), min(size, _JOBS_PER_WORKER * len(self._workers)))
        jobs = (job._replace(genomes=job.genomes.take(chunk)) for chunk in chunks)
        return np.concatenate(self._workers.map(jobs))


def _combine_episodes(episode_scores: list[Floats], job: EvaluationJob) -> Floats:
    """Average or concatenate ``episode_scores``, as ``job.mean`` specifies."""
    scores: Floats = np.mean(episode_scores, axis=0) if job.mean else np.concatenate(episode_scores)
    return scores


def _check_scalar_scores(scores: Any, size: int) -> Floats:
    """Return ``scores`` as an array, or raise a ``TypeError`` that shows an invalid one."""
    try:
        return check_scores(scores, size)
    except (TypeError, ValueError) as error:
        invalid = next((score for score in scores if not isinstance(score, float)), scores[0])
        hint = " For (score, behaviour), give novelty=True." if isinstance(invalid, tuple) else ""
        message = f"The fitness function must return one number, got {invalid!r}.{hint}"
        raise TypeError(message) from error


def _check_pair(returned: object) -> tuple[Any, ...]:
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise TypeError(
            "With novelty, the fitness function must return (score, behaviour), "
            f"got {returned!r:.80}."
        )
    return returned
