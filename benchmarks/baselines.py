"""The methods of ``benchmarks.compare``. The peer libraries run without Evolution installed."""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

START_TIME = time.monotonic()
VALIDATION_SIZE, PLACEHOLDER_TEST_SIZE = 2500, 100


class RunConfig(NamedTuple):
    """The data, time budget, seed, parameter limit and output directory of one run."""

    x: np.ndarray
    y: np.ndarray
    seconds: float
    seed: int
    max_params: int | None
    directory: Path

    @property
    def seconds_left(self) -> float:
        return self.seconds - get_elapsed_seconds()

    def split_data(self) -> tuple[Any, Any, tuple[Any, Any]]:
        """Return the training inputs, the training labels and the validation set."""
        order = np.random.default_rng(self.seed).permutation(len(self.y))
        validation, train = np.split(order, [min(VALIDATION_SIZE, len(order) // 5)])
        return self.x[train], self.y[train], (self.x[validation], self.y[validation])

    def split_with_test_set(self) -> tuple[Any, Any, dict[str, Any]]:
        """Return the training inputs and labels, and ``validation_data`` and ``test_data``.

        Without ``test_data``, Evolution would hold out far more samples. Its score is unused.
        """
        x, y, validation = self.split_data()
        size = min(PLACEHOLDER_TEST_SIZE, len(y) // 10)
        held_out = {"validation_data": validation, "test_data": (x[:size], y[:size])}
        return x[size:], y[size:], held_out


class RunResult(NamedTuple):
    """The result of one method.

    Attributes:
        model: The final Keras model.
        curve: Pairs of elapsed seconds and validation accuracy.
        trials: The number of trials.
        seconds: The duration of the run.
        proposal_seconds: The time spent on proposing candidates.
    """

    model: Any
    curve: list[tuple[float, float]]
    trials: int
    seconds: float
    proposal_seconds: float = 0.0


def get_elapsed_seconds() -> float:
    return time.monotonic() - START_TIME


def run_evolution(config: RunConfig, variant: str = "") -> RunResult:
    """Run ``ev.search`` with its defaults, or with the options of the ablation ``variant``."""
    import evolution as ev
    from evolution import layers as L

    conv = L.Conv(ev.IntRange(16, 256, step=16, start=32))
    options = {
        "": {},
        "single": {"space": ev.MutableEdge([conv, L.MaxPool(), L.Identity()], max_vertices=14)},
        "random": {"strategy": ev.RandomSearch(), "inherit": False},
        "scratch": {"inherit": False},
        "adamw": {"recipe": ev.Recipe(optimizer=create_adamw)},
        "no-prior": {"strategy": ev.AgingEvolution(candidates=1)},
    }[variant]
    curve, proposal_durations = [], []

    class CurveRecorder(ev.Callback):
        def on_trial_end(self, trial: ev.Trial) -> None:
            if trial.score is not None:
                curve.append((get_elapsed_seconds(), trial.score))

        def on_final_validation(self, steps: int, score: float) -> None:
            curve.append((get_elapsed_seconds(), score))

    propose_candidate = ev.Study.propose_candidate

    def time_proposal(study: ev.Study) -> Any:  # No callback hook surrounds a proposal.
        start_time = time.monotonic()
        candidate = propose_candidate(study)
        proposal_durations.append(time.monotonic() - start_time)
        return candidate

    x, y, held_out = config.split_with_test_set()
    with mock.patch.object(ev.Study, "propose_candidate", time_proposal):
        result = ev.search(
            x,
            y,
            time_budget=config.seconds_left,
            directory=config.directory / "run",
            seed=config.seed,
            constraints=[ev.MaxParams(config.max_params)] if config.max_params else [],
            callbacks=[CurveRecorder()],
            **held_out,
            **options,
        )
    seconds = get_elapsed_seconds()
    curve.append((seconds, result.validation_score))
    return RunResult(result.model, curve, len(result.trials), seconds, sum(proposal_durations))


def create_adamw() -> Any:
    import keras

    return keras.optimizers.AdamW(0.01)


def run_expert(config: RunConfig) -> RunResult:
    """Train one fixed residual network for the whole time budget, on all cores.

    It uses Evolution's trainer, with the flip and shift augmentations enabled from the first step.
    """
    import evolution as ev
    from evolution import layers as L
    from evolution.data.dataset import Dataset
    from evolution.evolve.trial import TrainingBudget
    from evolution.train.messages import TrainingResult, TrainRequest
    from evolution.train.recipe import HYPERPARAMETERS, choose_batch_size, choose_weight_decay
    from evolution.train.service import get_worker_environment

    os.environ.update(get_worker_environment())
    from evolution.train.model import build_inference_model
    from evolution.train.trainer import Trainer

    x, y, held_out = config.split_with_test_set()
    task = Dataset(x, y, **held_out).create_task(config.seed)
    for width in range(48 if config.seconds >= 300 else 32, 0, -1):
        edges: list[ev.Edge] = [L.Whiten(32, strides=2)]
        for stage in range(3):
            edges += [L.MaxPool()] * (stage > 0)
            edges += [L.Conv(width * 2**stage), ev.FixedEdge.parallel(L.Identity(), L.Conv())]
        plan = ev.lower(ev.FixedEdge.chain(*edges), x.shape[1:], stem=task.stem, head=task.head)
        if plan.param_count <= (config.max_params or np.inf):
            break
    recipe = ev.Recipe(batch_size=choose_batch_size(task), weight_decay=choose_weight_decay(task))
    trainer, curve = Trainer(task, recipe, {}), []
    request = TrainRequest(
        plan=plan,
        seed=config.seed,
        budget=TrainingBudget(10**9, config.seconds_left - 1),
        hyperparameters={name: getattr(recipe, name) for name in HYPERPARAMETERS},
        augmentations=("flip", "shift"),
        is_final=True,
    )

    def iterate_messages() -> Any:
        yield (yield from trainer.train_network(request))

    for result in (value for value in iterate_messages() if isinstance(value, TrainingResult)):
        curve.append((get_elapsed_seconds(), result.score))
    return RunResult(build_inference_model(result.trained, {}), curve, 1, get_elapsed_seconds())


def run_peer(config: RunConfig, search: Any) -> RunResult:
    """Run the peer library's ``search`` until the deadline, and keep its best epoch."""
    import keras

    keras.utils.set_random_seed(config.seed)
    curve, trials, file = [], [], config.directory / "best.keras"

    class DeadlineExceeded(BaseException):  # KerasTuner would catch an Exception, and retry.
        pass

    class DeadlineCallback(keras.callbacks.Callback):
        def __deepcopy__(self, memo: Any) -> DeadlineCallback:
            return DeadlineCallback()

        def on_train_begin(self, logs: Any = None) -> None:
            trials.append(get_elapsed_seconds())

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            self.model.stop_training |= config.seconds_left < 0

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            best = max((score for _, score in curve), default=0)
            if logs["val_accuracy"] > best:
                self.model.save(file)
            curve.append((get_elapsed_seconds(), max(best, logs["val_accuracy"])))
            if config.seconds_left < 0:
                raise DeadlineExceeded

    x, y, validation = config.split_data()
    try:
        search(config, x, y, validation_data=validation, callbacks=[DeadlineCallback()], verbose=0)
    except DeadlineExceeded:
        trials.append(None)
    seconds = get_elapsed_seconds()
    model = keras.saving.load_model(file, compile=False)
    return RunResult(model, curve, len([*filter(None, trials)]), seconds)


def search_with_autokeras(config: RunConfig, x: Any, y: Any, **fit_options: Any) -> None:
    import autokeras as ak

    ak.ImageClassifier(seed=config.seed, directory=str(config.directory)).fit(x, y, **fit_options)


def search_with_kerastuner(config: RunConfig, x: Any, y: Any, **fit_options: Any) -> None:
    """Run Hyperband on the search space of KerasTuner's tutorial, with batch normalization."""
    import keras
    import keras_tuner as kt
    from keras import layers

    def build_model(hp: Any) -> Any:
        stack = [keras.Input(x.shape[1:]), layers.Rescaling(1 / 255)]
        for block in range(hp.Int("blocks", 2, 4)):
            filters = hp.Int(f"filters{block}", 16 * 2**block, 48 * 2**block, step=16)
            stack += [layers.Conv2D(filters, 3, padding="same"), layers.MaxPooling2D()]
            stack += [layers.BatchNormalization(momentum=0.9), layers.ReLU()]
        stack += [layers.Flatten(), layers.Dropout(hp.Float("dropout", 0, 0.5, step=0.1))]
        model = keras.Sequential([*stack, layers.Dense(y.max() + 1, activation="softmax")])
        optimizer = keras.optimizers.Adam(hp.Float("rate", 3e-4, 1e-2, sampling="log"))
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    tuner = kt.Hyperband(
        build_model,
        "val_accuracy",
        9,
        hyperband_iterations=99,
        seed=config.seed,
        directory=config.directory,
    )
    tuner.search(x, y, batch_size=128, **fit_options)


PEERS = {
    "autokeras": partial(run_peer, search=search_with_autokeras),
    "kerastuner": partial(run_peer, search=search_with_kerastuner),
}
VARIANTS = "single", "random", "scratch", "no-prior", "adamw"
METHODS = {
    "evolution": run_evolution,
    "expert": run_expert,
    **{variant: partial(run_evolution, variant=variant) for variant in VARIANTS},
    **PEERS,
}

if __name__ == "__main__":
    method, file, seconds, seed, max_params, directory = json.loads(sys.argv[1])
    with np.load(file) as data:
        x, y = data["x_train"], data["y_train"].ravel().astype(int)
        result = METHODS[method](RunConfig(x, y, seconds, seed, max_params, Path(directory)))
        predicted = result.model.predict(data["x_test"], batch_size=250, verbose=0).argmax(axis=1)
        test = float(np.mean(predicted == data["y_test"].ravel()))
    record = result._asdict() | {"model": None, "test": test, "params": result.model.count_params()}
    Path(directory, "record.json").write_text(json.dumps(record))
