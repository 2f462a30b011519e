"""Builds, trains and scores one network at a time, inside a worker."""

import itertools
import math
import time
from collections.abc import Generator, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import keras
import numpy as np

from evolution.core.random import derive_seed
from evolution.data.evaluation import Evaluation, evaluate_outputs
from evolution.data.inputs import Array
from evolution.data.task import Split, Task
from evolution.evolve.ranking import get_sort_key
from evolution.layers.stem_head import LAST_DENSE
from evolution.train.augmentation import PREREQUISITES, SAMPLERS, Sampler, sample_augmentations
from evolution.train.data_loader import Batch, DataLoader
from evolution.train.engines import get_engine_class
from evolution.train.engines.engine import Engine
from evolution.train.inheritance import inherit_weights
from evolution.train.initialization import DataDependentInitializer
from evolution.train.keras_loader import set_keras_config
from evolution.train.losses import FAILED_VALIDATION, ValidationResult, create_objective
from evolution.train.messages import (
    EvaluateRequest,
    LossRecord,
    ModelState,
    TrainingResult,
    TrainRequest,
    WorkerInfo,
)
from evolution.train.model import LOGIT_SCALE, PlanModel, build_inference_model
from evolution.train.muon import Muon
from evolution.train.recipe import Recipe, choose_batch_size
from evolution.train.schedule import TrainingProgress
from evolution.train.serialization import to_bytes
from evolution.train.throughput import measure_device_speed
from evolution.train.training_model import build_training_network

_FINAL_VALIDATION_COUNT = 6
_STALLED_VALIDATION_COUNT, _MIN_LOSS_IMPROVEMENT = 2, 0.01
_LOSS_RECORDS_PER_VALIDATION = 10
_HEARTBEAT_SECONDS = 10
_TIMING_STEPS = 4
_CACHE_SIZE = 4
_TRACED_HYPERPARAMETERS = "muon_rate", "adam_rate", "weight_decay"
_AUTOTUNE_MIN_STEPS, _AUTOTUNE_MIN_SECONDS = 5000, 60
# Sooner, a network may not yet have learned the features that an augmentation destroys.
_EPOCHS_BEFORE_AUGMENTATION = 3


class _CompiledNetwork(NamedTuple):
    """A network with its traced step, and the initial values of its optimizer's variables."""

    network: PlanModel
    engine: Engine
    optimizer_state: list[Array]


class Trainer:
    """The arguments are the attributes of ``TrainerService``."""

    def __init__(
        self, task: Task, recipe: Recipe, learning_rate_multipliers: Mapping[str, float]
    ) -> None:
        set_keras_config()
        self._task, self._recipe, self._multipliers = task, recipe, learning_rate_multipliers
        self._initializer = DataDependentInitializer(task)
        self._objective = create_objective(task, recipe)
        self._samplers = SAMPLERS.get(task.kind, {}) if recipe.augment == "auto" else {}
        self._engine_class = get_engine_class()
        self._get_predictor = lru_cache(maxsize=_CACHE_SIZE)(self._engine_class.make_predictor)
        self._compiled: dict[Hashable, _CompiledNetwork] = {}
        self._uses_gpu = self._engine_class.get_device().gpu
        self._loader = DataLoader(task, recipe, uses_gpu=self._uses_gpu)

    def get_worker_info(self) -> WorkerInfo:
        """Return a description of this worker's device."""
        return WorkerInfo(self._uses_gpu, measure_device_speed())

    def train_network(
        self, request: TrainRequest
    ) -> Generator[LossRecord | TrainingResult, None, TrainingResult]:
        """Yield the training curve and any intermediate results, and return the last result."""
        budget = request.budget
        deadline = time.monotonic() + budget.seconds
        network, engine = self._prepare_network(request)
        if request.evaluate_only:
            result = self._make_result(request, network, 0, 0)
            return result._replace(step_seconds=self._measure_step_seconds(request, engine))
        if request.is_final and request.augmentations is None:
            selected = self._select_augmentations(network, self._validate_network(network))
            request = replace(request, augmentations=selected)
        inherited_steps = request.parent.steps if request.parent else 0
        validation_count = _FINAL_VALIDATION_COUNT if request.is_final else 1
        progress = TrainingProgress(budget.steps, deadline, budget.min_seconds)
        history: list[tuple[float, float]] = []
        for loss in self._run_steps(request, engine, progress, validation_count):
            steps = inherited_steps + progress.steps
            if not math.isfinite(loss):
                return TrainingResult(math.nan, loss, ModelState(request.plan, {}, steps))
            yield LossRecord(steps, loss)
            if progress.fraction < 1 and progress.has_completed_interval(validation_count):
                result = self._make_result(request, network, steps, progress.step_seconds)
                history.append((result.score, result.loss))
                if request.stops_early and self._has_stalled(history):
                    return result
                yield result
                progress.restart_step_timer()
        return self._make_result(request, network, steps, progress.step_seconds)

    def evaluate_on_test_set(self, request: EvaluateRequest) -> Evaluation:
        """Return the test score of the float32 inference model that the user receives."""
        model = build_inference_model(request.trained, {})
        return evaluate_outputs(self._task, self._predict_outputs(model, self._task.test))

    def _has_stalled(self, history: list[tuple[float, float]]) -> bool:
        """Return whether the latest pairs of score and loss in ``history`` improved neither."""
        earlier, latest = history[:-_STALLED_VALIDATION_COUNT], history[-_STALLED_VALIDATION_COUNT:]
        if not earlier:
            return False
        sign = self._task.scorer.direction.sign
        best_score = max(sign * score for score, _ in earlier)
        best_loss = min(loss for _, loss in earlier) - _MIN_LOSS_IMPROVEMENT
        return all(sign * score <= best_score and loss >= best_loss for score, loss in latest)

    def _run_steps(
        self,
        request: TrainRequest,
        engine: Engine,
        progress: TrainingProgress,
        validation_count: int,
    ) -> Iterator[float]:
        """Train to the end of ``progress``. The model is usable whenever a mean loss is yielded."""
        batches = self._iterate_batches(request)
        peak_rate, reported_steps = float(engine.model.optimizer.learning_rate), 0
        while progress.fraction < 1:
            rate = peak_rate * self._recipe.schedule(progress.next_midpoint)
            rate *= progress.compute_cooldown_factor(validation_count)
            loss = engine.run_step(rate, next(batches))
            has_diverged = progress.should_synchronize and not math.isfinite(loss)
            progress.record_step()
            unreported_seconds = (progress.steps - reported_steps) * progress.step_seconds
            if (
                has_diverged
                or unreported_seconds > _HEARTBEAT_SECONDS
                or progress.has_completed_interval(validation_count)
                or progress.has_completed_interval(validation_count * _LOSS_RECORDS_PER_VALIDATION)
            ):
                mean_loss, reported_steps = float(loss), progress.steps
                engine.sync_state()
                yield mean_loss

    def _iterate_batches(self, request: TrainRequest) -> Iterator[Batch]:
        hyperparameters, names = request.hyperparameters, request.augmentations or ()
        return self._loader.iterate_batches(
            min(int(hyperparameters["batch_size"]), self._task.train.size),
            partial(self._objective.encode_targets, smoothing=hyperparameters["label_smoothing"]),
            [sampler for name, sampler in self._samplers.items() if name in names],
            np.random.default_rng(request.seed),
        )

    def _measure_step_seconds(self, request: TrainRequest, engine: Engine) -> float:
        progress = TrainingProgress(_TIMING_STEPS, math.inf)
        for batch in itertools.islice(self._iterate_batches(request), _TIMING_STEPS):
            float(engine.run_step(0.0, batch))
            progress.record_step()
        return progress.step_seconds

    def _prepare_network(self, request: TrainRequest) -> tuple[PlanModel, Engine]:
        """Return the network of ``request`` with its initial weights, and its engine.

        A network that only trains for longer reuses its traced step, if this worker has it.
        """
        keras.utils.clear_session(free_memory=False)
        keras.utils.set_random_seed(request.seed)
        plan, parent, budget = request.plan, request.parent, request.budget
        is_long = budget.steps >= _AUTOTUNE_MIN_STEPS and budget.seconds >= _AUTOTUNE_MIN_SECONDS
        autotune = request.is_final and is_long and self._uses_gpu
        key = (
            plan.fingerprint,
            tuple(step.key for step in plan.steps),
            tuple(request.hyperparameters[name] for name in _TRACED_HYPERPARAMETERS),
            (request.evaluate_only, autotune),
        )
        compiled = self._compiled.pop(key, None)
        if compiled is None or parent is None or parent.plan.fingerprint != plan.fingerprint:
            compiled = self._compile_network(request, autotune=autotune)
        self._compiled[key] = network, engine, optimizer_state = compiled
        if len(self._compiled) > _CACHE_SIZE:
            del self._compiled[next(iter(self._compiled))]
        weights = network.get_weights()
        if parent:
            weights = inherit_weights(plan, weights, parent)
        else:  # A random head adds noise that a small data set never trains away.
            weights[f"{LAST_DENSE}|0|kernel"] *= 0
        network.set_weights(weights | self._initializer.compute_weights(plan))
        for variable, value in zip(network.model.optimizer.variables, optimizer_state, strict=True):
            variable.assign(value)
        # Dropout must not depend on whether the network was cached.
        seeds = [v for v in network.model.variables if v.name == "seed_generator_state"]
        for index, variable in enumerate(seeds):
            variable.assign([derive_seed(request.seed, index), 0])
        return network, engine

    def _compile_network(self, request: TrainRequest, *, autotune: bool) -> _CompiledNetwork:
        mixed_precision = False if request.evaluate_only else self._recipe.mixed_precision
        network = build_training_network(request.plan, {}, mixed_precision)
        optimizer = self._create_optimizer(request, network)
        network.model.compile(optimizer, self._objective.make_keras_loss(), auto_scale_loss=False)
        engine = self._engine_class(network.model, autotune=autotune)
        state = [np.array(keras.ops.convert_to_numpy(v)) for v in optimizer.variables]
        return _CompiledNetwork(network, engine, state)

    def _create_optimizer(self, request: TrainRequest, network: PlanModel) -> keras.Optimizer:
        if self._recipe.optimizer:
            return self._recipe.optimizer()
        return Muon(
            network.list_matrix_variables(normalized=True),
            muon_learning_rate=request.hyperparameters["muon_rate"],
            adam_learning_rate=request.hyperparameters["adam_rate"],
            adam_weight_decay=request.hyperparameters["weight_decay"],
            multipliers={
                id(variable): self._multipliers.get(key, 1.0)
                for key, layer in network.layers.items()
                for variable in layer.trainable_weights
            },
        )

    def _make_result(
        self, request: TrainRequest, network: PlanModel, steps: int, step_seconds: float
    ) -> TrainingResult:
        """Validate ``network``, and serialize it if it exceeds ``request.best_sort_key``."""
        validation = self._validate_network(network, calibrate=not request.evaluate_only)
        weights = network.get_weights() | self._initializer.compute_weights(request.plan)
        trained = ModelState(request.plan, weights | {LOGIT_SCALE: validation.logit_scale}, steps)
        augmentations, saved_model = request.augmentations, None
        epochs = steps * request.hyperparameters["batch_size"] / self._task.train.size
        if augmentations is None and epochs >= _EPOCHS_BEFORE_AUGMENTATION:
            augmentations = self._select_augmentations(network, validation)
        score, loss = validation.score, validation.loss
        if get_sort_key(score, loss, self._task.scorer.direction) > request.best_sort_key:
            saved_model = to_bytes(build_inference_model(trained, {}, self._task.contract.table))
        return TrainingResult(score, loss, trained, step_seconds, augmentations, saved_model)

    def _select_augmentations(
        self, network: PlanModel, baseline: ValidationResult
    ) -> tuple[str, ...] | None:
        """Return the augmentations that barely raise the validation loss above ``baseline``.

        The result is ``None`` if ``network`` has learned too little to tell.
        """
        if not self._samplers or network.plan.reads_token_ids:
            return ()
        tolerance = self._objective.compute_tolerance(baseline)
        if not tolerance > 0.01 * baseline.loss:
            return None
        selected: list[str] = []
        for name, sampler in self._samplers.items():
            if name in PREREQUISITES and PREREQUISITES[name] not in selected:
                continue
            if self._validate_network(network, sampler).loss <= baseline.loss + tolerance:
                selected.append(name)
        return tuple(selected)

    def _validate_network(
        self, network: PlanModel, sampler: Sampler | None = None, *, calibrate: bool = True
    ) -> ValidationResult:
        outputs = self._predict_outputs(network.model, self._task.validation, sampler)
        if not np.isfinite(outputs).all():
            return FAILED_VALIDATION
        return self._objective.score_outputs(outputs, calibrate=calibrate)

    def _predict_outputs(
        self, model: keras.Model, split: Split, sampler: Sampler | None = None
    ) -> Array:
        batch_size = min(choose_batch_size(self._task), split.size)
        if isinstance(self._recipe.batch_size, int):  # It may be set to fit the memory.
            batch_size = min(self._recipe.batch_size, split.size)
        # The last batch wraps around, since a batch of another size would be traced again.
        indices = np.resize(np.arange(split.size), (math.ceil(split.size / batch_size), batch_size))
        samplers, rng = [sampler] if sampler else [], np.random.default_rng(0)
        batches = (
            sample_augmentations(samplers, x.shape, rng).transform_batch(x)
            for x in map(split.get_inputs, indices)
        )
        outputs = list(map(self._get_predictor(model), batches))  # Reading one would synchronize.
        return np.concatenate(list(map(keras.ops.convert_to_numpy, outputs)))[: split.size]
