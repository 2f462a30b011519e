"""One generation of weight evolution, and the selection of the best weights."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from evolution.core.errors import DirectoryError, SearchError
from evolution.core.random import derive_seed
from evolution.generational.result import DEFAULT_RETESTS
from evolution.storage.checkpoint import Checkpoint
from evolution.storage.run_directory import MODEL_FILE_NAME, RunDirectory
from evolution.train.serialization import to_bytes
from evolution.weights.data import Floats, Scores
from evolution.weights.keras_model import KerasModel, assign_weights
from evolution.weights.objectives import FitnessObjective, Objective, ValidationResult
from evolution.weights.sampling import PopulationSample
from evolution.weights.storage import BestSolution, EvolverState, decode_state, encode_state
from evolution.weights.strategies import Strategy

if TYPE_CHECKING:
    from evolution.monitoring.tensorboard_writer import TensorBoardWriter

_VALIDATION_COST_FRACTION = 0.1  # For validating the mean and the average.
_AVERAGING_RATE = 6  # The moving average covers about the last sixth of the run.


class WeightEvolver:
    """Implements the ``Evolver`` and ``Retester`` protocols of ``run_generations``."""

    def __init__(
        self,
        model: KerasModel,
        objective: Objective,
        strategy: Strategy,
        *,
        population_size: int,
        seed: int,
        evaluate_on_test_set: Callable[[Floats], ValidationResult] | None,
    ) -> None:
        self.seed = seed
        self._model, self._objective, self._strategy = model, objective, strategy
        self._pair_count = population_size // 2
        self._evaluate_on_test_set = evaluate_on_test_set
        validation_cost = 2 * objective.estimate_validation_cost(population_size)
        self._validation_interval = math.ceil(validation_cost / _VALIDATION_COST_FRACTION)
        best = self._validate_weights(model.initial_weights)
        self.state = EvolverState(
            mean=model.initial_weights,
            sigma=strategy.sigma,
            scales=objective.scales,
            average=model.initial_weights,
            best=best,
            selection_score=best.score,
        )

    @property
    def retest_count(self) -> int:
        if isinstance(self._objective, FitnessObjective) and self._objective.episode_config:
            return self._objective.episode_config.retests
        return DEFAULT_RETESTS

    def evaluate_generation(self, generation: int) -> tuple[EvolverState, dict[str, float]]:
        """Return the state after ``generation``, and that generation's metrics."""
        strategy, state = self._strategy, self.state
        mean, sigma = state.mean, state.sigma
        seed = derive_seed(self.seed, generation)
        sample = PopulationSample(mean, np.float32(sigma) * state.scales, self._pair_count, seed)
        scores, perturbations = self._objective.evaluate_population(sample)
        sort_keys = self._compute_sort_keys(scores)
        finite_scores = scores[1:][np.isfinite(scores[1:])]
        if len(finite_scores):
            utilities = strategy.learning_rate * strategy.shares(sort_keys[1:])
            mean = mean + perturbations.compute_update(utilities)
        elif generation == 0 and not math.isfinite(scores[0]):
            raise SearchError(f"{self._objective.name} was NaN or infinite for every member.")

        averaging_weight = _AVERAGING_RATE / (generation + _AVERAGING_RATE)
        state = state._replace(
            mean=mean,
            sigma=strategy.adapt_sigma(sigma, sort_keys[0], sort_keys[1:], generation),
            average=state.average + (mean - state.average) * averaging_weight,
            is_validated=False,
        )
        generation_count = generation + 1
        # Also validate at each power of two, so that a short run reports progress.
        if generation_count % self._validation_interval == 0 or generation_count.bit_count() == 1:
            state = self._update_best(state)
        mean_score = finite_scores.mean() if len(finite_scores) else math.nan
        return state, _get_best_metrics(state.best) | {"mean": mean_score, "sigma": sigma}

    def apply_evaluation(
        self, evaluation: tuple[EvolverState, dict[str, float]]
    ) -> dict[str, float]:
        """Adopt the state in ``evaluation``, and return its metrics."""
        self.state, metrics = evaluation
        return metrics

    def finalize_best(self) -> dict[str, float]:
        """Run any pending validation and score the test set. Return the metrics that changed."""
        state, metrics = self.state, {}
        if not state.is_validated:
            state = self._update_best(state)
            metrics = _get_best_metrics(state.best)
        if self._evaluate_on_test_set:
            state = state._replace(test_score=self._evaluate_on_test_set(state.best.weights).score)
        self.state = state
        return metrics

    def format_status(self) -> str:
        """Return the best score and, for a classifier, its report."""
        best = self.state.best
        text = f"{self._objective.name} {best.score:.4g}"
        return f"{text}, {best.classes}" if best.classes else text

    def create_checkpoint(self) -> Checkpoint:
        """Return the encoded state."""
        return encode_state(self.state)

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Load the state in ``checkpoint``, whose arrays must fit the model."""
        state = decode_state(checkpoint)
        for name, expected in encode_state(self.state).arrays.items():
            array = checkpoint.arrays[name]
            if (array.shape, array.dtype) != (expected.shape, expected.dtype):
                raise ValueError(f"its array {name!r} does not fit the model")
        self.state = state._replace(test_score=None)

    def reevaluate_best(self, *, branched: bool) -> float:
        """Validate the restored best weights with the current objective, and return their score."""
        state = self._revalidate_best(self.state)
        stored_score, score = self.state.selection_score, state.selection_score
        # The tolerance allows for another machine's rounding.
        is_close = np.isclose(score, stored_score, rtol=1e-3, atol=1e-6, equal_nan=True)
        if self._objective.is_deterministic and not is_close:
            raise DirectoryError(
                "directory holds a run with another model or metric: its best weights scored "
                f"{stored_score:.6g} there, and score {score:.6g} here. Use the same ones to "
                "resume, or choose another directory."
            )
        self.state = state
        return state.best.score

    def write_artifacts(
        self, run: RunDirectory, board: "TensorBoardWriter", generation: int
    ) -> None:
        """Write the best model to ``run``, and its classification report to ``board``."""
        _, report, weights = self.state.best
        run.write_file(MODEL_FILE_NAME, to_bytes(assign_weights(self._model.model, weights)))
        if report and np.isfinite(report.true_probability).all():
            board.write_histogram(
                "true_probability", report.true_probability.astype(float), generation
            )
            board.write_text("classes", str(report), generation)

    def retest_best(self, seeds: Sequence[int]) -> Scores | None:
        """Return the best weights' fitness for each of ``seeds``, or ``None`` if it is exact."""
        objective, state = self._objective, self.state
        if isinstance(objective, FitnessObjective) and (objective.episode_config or state.is_noisy):
            return np.array(objective.run_episodes(state.best.weights, seeds))
        return None

    def set_best_score(self, score: float) -> None:
        """Replace the score that other weights must reach to become the best."""
        self.state = self.state._replace(best=self.state.best._replace(score=score))

    def _update_best(self, state: EvolverState) -> EvolverState:
        """Replace ``state.best`` if the mean or the average validates at least as well."""
        if not self._objective.is_deterministic:  # Its score may be lucky, or now outdated.
            revalidated = self._revalidate_best(state)
            state = revalidated._replace(is_noisy=state.is_noisy or revalidated is not state)
        candidates = [*map(self._validate_weights, (state.mean, state.average)), state.best]
        scores = np.array([candidate.score for candidate in candidates])
        best = candidates[self._compute_sort_keys(scores).argmax()]
        if best is not state.best:
            state = state._replace(best=best, selection_score=best.score)
        return state._replace(is_validated=True)

    def _revalidate_best(self, state: EvolverState) -> EvolverState:
        """Validate ``state.best`` again. Return ``state`` itself if the score is unchanged."""
        best = self._validate_weights(state.best.weights)
        if np.array_equal(best.score, state.selection_score, equal_nan=True):
            return state
        return state._replace(best=best, selection_score=best.score)

    def _validate_weights(self, weights: Floats) -> BestSolution:
        score, report = self._objective.validate_weights(weights)
        return BestSolution(score, report, weights)

    def _compute_sort_keys(self, scores: Scores) -> Scores:
        """Orient ``scores`` so that higher is better, with ``-inf`` for non-finite ones."""
        return np.where(np.isfinite(scores), self._objective.direction.sign * scores, -np.inf)


def _get_best_metrics(best: BestSolution) -> dict[str, float]:
    metrics = {"best": best.score}
    if best.classes:
        metrics["accuracy"] = best.classes.accuracy
    return metrics
