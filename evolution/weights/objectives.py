"""What weight evolution optimizes: a metric on a data set, or a fitness function."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np

from evolution.core.budget import Direction
from evolution.core.random import derive_seed
from evolution.data.metrics import MetricLike, convert_to_score, get_function_name
from evolution.generational.result import EpisodeConfig
from evolution.weights.classification_report import ClassReport
from evolution.weights.data import (
    ArrayDataset,
    Floats,
    Scores,
    compute_rms,
    concatenate_arrays,
    index_arrays,
    match_input_shape,
    split_batches,
)
from evolution.weights.dense_stack import build_dense_stack
from evolution.weights.keras_model import KerasModel
from evolution.weights.low_rank import LowRankPerturbations, compute_layer_scales
from evolution.weights.metrics import resolve_metric
from evolution.weights.outputs import OutputType
from evolution.weights.sampling import (
    FullRankPerturbations,
    Perturbations,
    PopulationSample,
    compute_variable_scales,
)

DEFAULT_BATCH_SIZE = 32
DEFAULT_VALIDATION_SAMPLES = 5000  # Taken from the training set if there is no validation set.
_PREDICTION_BATCH_SIZE = 500
_PROBE_SAMPLES = 32
_LOW_RANK_COST = 20  # A low-rank generation costs about this many forward passes of one model.


class ValidationResult(NamedTuple):
    """A score on fixed samples or episodes, which is comparable between generations."""

    score: float
    classes: ClassReport | None = None


class Objective(Protocol):
    """The interface through which ``WeightEvolver`` scores weights.

    Attributes:
        name: The name of the metric or the fitness function.
        direction: Whether higher or lower scores are better.
        scales: The noise's standard deviation for each layer or variable at ``sigma=1``.
        is_deterministic: Whether the same weights always get the same validation score.
    """

    name: str
    direction: Direction
    scales: Floats
    is_deterministic: bool

    def evaluate_population(self, sample: PopulationSample) -> tuple[Scores, Perturbations]:
        """Return the scores of the mean and then the members, and the members' perturbations."""

    def validate_weights(self, weights: Floats) -> ValidationResult:
        """Score ``weights`` on the validation set or on fixed episodes."""

    def estimate_validation_cost(self, population_size: int) -> float:
        """Return the cost of one validation in generations. It is not timed, so runs repeat."""

    def get_config(self) -> dict[str, Any]:
        """Return the JSON values that must match to resume."""


class DataObjective:
    """A metric on a new batch of the training set in each generation.

    A stateful model gets its samples in order, and by default the whole training set as one batch.
    """

    is_deterministic = True

    def __init__(
        self,
        model: KerasModel,
        train: ArrayDataset,
        validation: ArrayDataset | None,
        *,
        metric: MetricLike,
        direction: str | None,
        batch_size: int | None,
    ) -> None:
        self._model = model
        self._stack = build_dense_stack(model)
        first_batch = index_arrays(train.x, slice(model.step_size))
        self._is_stateful = not self._stack and model.is_stateful(first_batch)
        if self._is_stateful:
            step_count = math.ceil((batch_size or train.sample_count) / model.step_size)
            batch_size = step_count * model.step_size
        else:
            first_batch = index_arrays(train.x, slice(_PROBE_SAMPLES))
        self._batch_size = min(batch_size or DEFAULT_BATCH_SIZE, train.sample_count)

        self._probe_outputs = self._probe_output_range(first_batch)
        self._metric = resolve_metric(metric, direction, train.y, self._probe_outputs)
        self.name, self.direction = self._metric.name, self._metric.direction
        is_classifier = self._metric.output_type is not OutputType.VALUES
        accepts_logits = is_classifier and not self._metric.takes_raw_outputs
        if self._stack and accepts_logits and (stack := self._stack.strip_output_activation()):
            self._stack, self._metric = stack, self._metric._replace(output_type=OutputType.LOGITS)

        self._train = subset = self.encode_dataset(train)
        if not self._is_stateful:
            subset = self._train.sample_batch(DEFAULT_VALIDATION_SAMPLES, seed=0)
        self._validation = subset
        if validation is not None:
            self._validation = self.encode_dataset(validation, prefix="validation ")
        self.scales = compute_variable_scales(model)
        if self._stack:
            initial_error = self._compute_initial_error(subset)
            self.scales = compute_layer_scales(self._stack, subset.x, initial_error)

    def encode_dataset(self, data: ArrayDataset, prefix: str = "") -> ArrayDataset:
        """Return ``data`` with its ``targets``. Errors put ``prefix`` before ``x`` and ``y``."""
        static_size = self._model.static_batch_size
        if self._is_stateful and static_size and data.sample_count % static_size:
            raise ValueError(
                f"The sample count of {prefix}x must be a multiple of the stateful model's batch "
                f"size, {static_size}, got {data.sample_count}."
            )
        targets = self._metric.encode_targets(f"{prefix}y", data.y, self._probe_outputs)
        return data._replace(targets=targets)

    def evaluate_population(self, sample: PopulationSample) -> tuple[Scores, Perturbations]:
        seed = derive_seed(sample.seed, "batch")
        if self._is_stateful:
            batch = self._train.sample_window(self._batch_size, self._model.step_size, seed)
        else:
            batch = self._train.sample_batch(self._batch_size, seed)
        perturbations: FullRankPerturbations | LowRankPerturbations
        chunks: Iterator[Any]
        if self._stack:
            perturbations = LowRankPerturbations(self._stack, batch.x, sample)
            chunks = perturbations.iterate_outputs()
        else:
            perturbations = FullRankPerturbations(self._model, sample)
            populations = perturbations.iterate_weights()
            chunks = (self._model.predict_population(weights, batch.x) for weights in populations)
        scores = [self._metric.compute_scores(batch, outputs) for outputs in chunks]
        return np.concatenate(scores), perturbations

    def validate_weights(self, weights: Floats) -> ValidationResult:
        return self.evaluate_weights(self._validation, weights)

    def evaluate_weights(self, data: ArrayDataset, weights: Floats) -> ValidationResult:
        """Score ``weights`` on ``data``, a result of ``encode_dataset``."""
        outputs = self._predict_outputs(weights, data.x)
        score = float(self._metric.compute_scores(data, index_arrays(outputs, None))[0])
        if self._metric.output_type is OutputType.VALUES:
            return ValidationResult(score)
        probabilities = self._metric.output_type.to_probabilities(outputs)
        return ValidationResult(score, ClassReport.from_probabilities(data.targets, probabilities))

    def estimate_validation_cost(self, population_size: int) -> float:
        pass_count = _LOW_RANK_COST if self._stack else population_size
        return self._validation.sample_count / (pass_count * self._batch_size)

    def get_config(self) -> dict[str, Any]:
        return {
            "data": self._train.compute_fingerprint(),
            "validation_data": self._validation.compute_fingerprint(),
            "metric": self.name,
            "batch_size": self._batch_size,
        }

    def _predict_outputs(self, weights: Floats, x: Any) -> Any:
        predict = (self._stack or self._model).create_predictor(weights)
        batch_size = self._model.step_size if self._is_stateful else _PREDICTION_BATCH_SIZE
        return concatenate_arrays([predict(batch) for batch in split_batches(x, batch_size)])

    def _probe_output_range(self, x: Any) -> Any:
        """Return outputs on ``x`` under extreme noise, which show whether they are bounded."""
        scales = 100 * compute_variable_scales(self._model)
        sample = PopulationSample(self._model.initial_weights, scales, pair_count=2, seed=0)
        members = chain.from_iterable(FullRankPerturbations(self._model, sample).iterate_weights())
        return concatenate_arrays([self._predict_outputs(weights, x) for weights in members])

    def _compute_initial_error(self, data: ArrayDataset) -> float | None:
        """Return the initial weights' RMSE on ``data``, or ``None`` if it is not a regression."""
        outputs, y = self._predict_outputs(self._model.initial_weights, data.x), data.y
        is_regression = self._metric.output_type is OutputType.VALUES and isinstance(y, np.ndarray)
        if not (is_regression and y.size == outputs.size and y.dtype.kind in "iuf"):
            return None
        return compute_rms(outputs.ravel() - y.ravel())


class Network:
    """One member of the population, as passed to a fitness function.

    Stateful layers keep their state between calls, as in Keras. Each call of the fitness function
    gets a network in its initial state.
    """

    def __init__(self, create_predictor: Callable[[], Callable[[Any], Any]], input_shape: Any):
        self._create_predictor = create_predictor
        self._input_shape = input_shape
        self._predict = create_predictor()

    def __call__(self, x: Any) -> Any:
        """Run the model in inference mode.

        Args:
            x: A batch, or one sample without the batch axis. A model with several inputs takes a
                list or dict of batches.

        Returns:
            The outputs as NumPy arrays, with a batch axis if ``x`` has one.

        Raises:
            ValueError: The shape of ``x`` does not match the model's input.
        """
        shape = self._input_shape
        if not isinstance(shape, tuple):  # The model has several inputs, or is subclassed.
            return self._predict(x)
        x = np.asarray(x)
        if x.ndim == len(shape) - 1:
            return index_arrays(self._predict(match_input_shape("x", x[None], shape)), 0)
        return self._predict(match_input_shape("x", x, shape))

    def reset(self) -> None:
        """Restore the initial state of all stateful layers."""
        self._predict = self._create_predictor()


class FitnessObjective:
    """The user's function of a ``Network``, such as the reward of an episode."""

    is_deterministic = False  # It may use randomness that no seed fixes, or a changing opponent.

    def __init__(
        self,
        model: KerasModel,
        fitness: Callable[..., float],
        episode_config: EpisodeConfig | None,
        direction: str | None,
    ) -> None:
        self.name = get_function_name(fitness)
        self.direction = Direction.from_string(direction or "maximize")
        self.scales = compute_variable_scales(model)
        self.episode_config = episode_config
        self._model, self._fitness = model, fitness
        self._create_predictor = (build_dense_stack(model) or model).create_predictor
        self._input_shape = getattr(model.model, "input_shape", None)

    def evaluate_population(self, sample: PopulationSample) -> tuple[Scores, Perturbations]:
        episode_count = self.episode_config.episodes if self.episode_config else 1
        seeds = [derive_seed(sample.seed, "episode", index) for index in range(episode_count)]
        perturbations = FullRankPerturbations(self._model, sample)
        members = chain.from_iterable(perturbations.iterate_weights())
        scores = [sum(self.run_episodes(weights, seeds)) / len(seeds) for weights in members]
        return np.array(scores), perturbations

    def validate_weights(self, weights: Floats) -> ValidationResult:
        seeds = range(self.episode_config.retests if self.episode_config else 1)
        return ValidationResult(sum(self.run_episodes(weights, seeds)) / len(seeds))

    def run_episodes(self, weights: Floats, seeds: Sequence[int]) -> list[float]:
        """Call the fitness function once per seed. It gets the seed only if it has episodes."""
        scores = []
        for seed in seeds:
            network = Network(lambda: self._create_predictor(weights), self._input_shape)
            score = self._fitness(network, seed) if self.episode_config else self._fitness(network)
            scores.append(convert_to_score("The fitness function", score))
        return scores

    def estimate_validation_cost(self, population_size: int) -> float:
        config = self.episode_config
        return (config.retests / config.episodes if config else 1) / population_size

    def get_config(self) -> dict[str, Any]:
        config = self.episode_config
        episodes = {"episodes": config.episodes, "retests": config.retests} if config else None
        return {"fitness": self.name, "episodes": episodes}
