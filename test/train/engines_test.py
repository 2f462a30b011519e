"""These hold on each Keras backend. Without a GPU, its code paths run on the CPU."""

import math
from functools import cache

import keras
import numpy as np
import pytest

import evolution as ev
from evolution import layers as L
from evolution.data.dataset import Dataset
from evolution.evolve.trial import TrainingBudget
from evolution.layer_search.spaces import build_default_space
from evolution.train import data_loader, messages, schedule, service
from evolution.train.augmentation import SAMPLERS
from evolution.train.data_loader import Batch, DataLoader, DeviceBatch
from evolution.train.engines import get_engine_class
from evolution.train.engines.engine import Device
from evolution.train.serialization import from_bytes
from evolution.train.trainer import Trainer
from evolution.train.training_model import FusedNormalization

HYPERPARAMETERS = {
    "batch_size": 32,
    "muon_rate": 0.08,
    "adam_rate": 0.01,
    "weight_decay": 0,
    "label_smoothing": 0.1,
}
RNG = np.random.default_rng(0)
to_numpy = keras.ops.convert_to_numpy


def make_task(shape, **options):
    y = np.arange(120) % 2
    x = RNG.integers(100, size=(120, *shape), dtype="uint8")
    x[y == 1] += 50
    return Dataset(x, y, **options).create_task(0)


def load_first_batch(task, gpu, **recipe):
    loader = DataLoader(task, ev.Recipe(**recipe), uses_gpu=gpu)
    samplers = list(SAMPLERS[task.kind].values())
    return next(loader.iterate_batches(32, np.float32, samplers, np.random.default_rng(0)))


@pytest.mark.parametrize("shape", [(24, 40, 3), (64, 2)])
def test_gpu_resident_data_gives_the_same_batch(shape):
    task = make_task(shape, sample_weight=np.arange(1, 121))
    host, device = (load_first_batch(task, gpu) for gpu in (False, True))
    assert isinstance(device.x, DeviceBatch)
    assert not np.array_equal(host.x, task.train.get_inputs(device.x.indices))
    for part, expected in zip(device.to_tensors(), host, strict=True):
        np.testing.assert_allclose(to_numpy(part), expected, atol=1e-3)


def test_a_users_augmentation_and_large_data_stay_on_the_host(monkeypatch):
    task = make_task((8, 8))
    assert not load_first_batch(task, True, augment=[lambda x, rng: 0 * x]).x.any()
    monkeypatch.setattr(data_loader, "_MAX_DEVICE_VALUES", 1000)
    assert isinstance(load_first_batch(task, True).x, np.ndarray)


def test_a_compiled_final_training_learns_in_bfloat16_from_rows_on_the_device(monkeypatch):
    monkeypatch.setattr(get_engine_class(), "get_device", staticmethod(lambda: Device.from_gpu(9)))
    monkeypatch.setattr("evolution.train.trainer._AUTOTUNE_MIN_STEPS", 30)
    monkeypatch.setattr("evolution.train.training_model._MIN_MIXED_PRECISION_FLOPS", 0)
    if keras.backend.backend() == "tensorflow":  # As Keras chooses on a GPU.
        monkeypatch.setattr(keras.Model, "jit_compile", property(lambda _: True, lambda *_: None))
    task = make_task((8, 8, 3))
    plan = ev.lower(L.Conv(4), (8, 8, 3), stem=task.stem, head=task.head)
    request = messages.TrainRequest(
        plan=plan,
        budget=TrainingBudget(30),
        hyperparameters=HYPERPARAMETERS,
        augmentations=("flip", "shift"),
        is_final=True,
    )
    trainer = Trainer(task, ev.Recipe(), {})
    _, engine = trainer._prepare_network(request)
    assert "bfloat16" in {layer.compute_dtype for layer in engine.model.layers}
    *_, last = (
        message
        for message in trainer.train_network(request)
        if isinstance(message, messages.TrainingResult)
    )
    if keras.backend.backend() == "tensorflow":
        assert engine._step._jit_compile
    outputs = from_bytes(last.saved_model, {}).predict_on_batch(task.test.get_inputs(slice(None)))
    assert last.score == task.compute_score(task.test, outputs) == 1


def test_steps_use_the_learning_rate_and_persist_after_sync_state():
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(keras.optimizers.SGD(), "mean_absolute_error")
    engine = get_engine_class()(model, autotune=False)
    batch = Batch(np.ones((2, 1), "float32"), np.full((2, 1), 10, "float32"), None)
    assert [float(engine.run_step(rate, batch)) for rate in (1.0, 2.0)] == [10, 9.5]
    engine.sync_state()
    assert float(engine.run_step(4.0, batch)) == 7
    engine.sync_state()
    assert to_numpy(engine.make_predictor(model)(batch.x)).tolist() == [[7], [7]]


def test_fused_normalization_matches_keras():
    images = RNG.normal(3, 2, (50, 6, 7, 2)).astype("float32")
    fused, stock = FusedNormalization(momentum=0.5), keras.layers.BatchNormalization(momentum=0.5)
    for training in (True, False):
        outputs = (to_numpy(layer(images, training=training)) for layer in (fused, stock))
        np.testing.assert_allclose(*outputs, atol=5e-3)


def test_asynchronous_steps_are_synchronized_with_progress(monkeypatch):
    monkeypatch.setattr(schedule.time, "monotonic", lambda: training.steps / 128 if waits else 0)
    waits = []
    training = schedule.TrainingProgress(100, math.inf)
    while training.fraction < 1:
        if training.should_synchronize:
            waits.append(training.steps)
        training.record_step()
    assert waits == [0, 1, *range(13, 100, 13)]


def test_plan_is_channels_last_regardless_of_the_keras_config():
    keras.config.set_image_data_format("channels_first")
    try:
        assert ev.build(ev.lower(L.Conv(4), (8, 8, 3))).output_shape == (None, 8, 8, 4)
        assert keras.config.image_data_format() == "channels_first"
    finally:
        keras.config.set_image_data_format("channels_last")


def test_workers_get_the_backend_that_this_process_has_loaded(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "numpy")
    assert service.get_worker_environment()["KERAS_BACKEND"] == keras.backend.backend() != "numpy"


def test_workers_keep_the_users_variables(monkeypatch):
    monkeypatch.setenv("TF_CUDNN_USE_AUTOTUNE", "1")
    assert service.get_worker_environment()["TF_CUDNN_USE_AUTOTUNE"] == "1"


@cache
def list_gpu_kernels(operation_type):
    from tensorflow.python.framework import kernels

    registered = kernels.get_registered_kernels_for_op(operation_type).kernel
    return [kernel for kernel in registered if kernel.device_type in ("GPU", "DEFAULT")]


def has_gpu_kernel(node):
    return any(
        all(
            {*(node.attr[constraint.name].list.type or [node.attr[constraint.name].type])}
            <= {0, *constraint.allowed_values.list.type}
            for constraint in kernel.constraint
        )
        for kernel in list_gpu_kernels(node.op)
    )


def list_operations_without_gpu_kernel(function, *arguments):
    graph = function.get_concrete_function(*arguments).graph.as_graph_def()
    functions = graph.library.function
    nodes = [*graph.node, *(node for nested in functions for node in nested.node_def)]
    return sorted({node.op for node in nodes if not has_gpu_kernel(node)})


@pytest.fixture
def tensorflow_gpu(monkeypatch):
    if keras.backend.backend() != "tensorflow" or not list_gpu_kernels("Conv2D"):
        pytest.skip("It needs a build of TensorFlow with GPU kernels")
    monkeypatch.setattr(get_engine_class(), "get_device", staticmethod(lambda: Device.from_gpu(9)))
    monkeypatch.setattr("evolution.train.training_model._MIN_MIXED_PRECISION_FLOPS", 0)


@pytest.mark.usefixtures("tensorflow_gpu")
def test_the_kernel_check_detects_an_unsupported_dtype():
    import tensorflow as tf

    gather = tf.function(lambda x: tf.gather(x, [0]), autograph=False)
    assert list_operations_without_gpu_kernel(gather, tf.zeros(2, "uint8")) == ["GatherV2"]
    assert not list_operations_without_gpu_kernel(gather, tf.zeros(2, "float16"))


@pytest.mark.usefixtures("tensorflow_gpu")
@pytest.mark.parametrize("shape", [(5,), (24, 8), (8, 8, 3)])
def test_every_operation_of_each_default_family_has_a_gpu_kernel(shape):
    task = make_task(shape, kind=["vector", "signal", "image"][len(shape) - 1])
    space, trainer = build_default_space(task), Trainer(task, ev.Recipe(), {})
    families = {name: space.choose(name) for name in getattr(space, "labels", ())}
    unsupported = {}
    for name, genome in (families or {"dense": space}).items():
        request = messages.TrainRequest(
            plan=ev.lower(genome, shape, stem=task.stem, head=task.head),
            budget=TrainingBudget(1),
            hyperparameters=HYPERPARAMETERS,
            augmentations=tuple(SAMPLERS.get(task.kind, ())),
        )
        _, engine = trainer._prepare_network(request)
        arguments = np.array(1, np.float32), next(trainer._iterate_batches(request))
        if operations := list_operations_without_gpu_kernel(engine._step, *arguments):
            unsupported[name] = operations
    assert not unsupported


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="oneDNN is TensorFlow's")
@pytest.mark.parametrize(("flag", "expected"), [("1", True), ("0", False)])
def test_a_cpu_uses_bfloat16_only_with_onednn(monkeypatch, flag, expected):
    monkeypatch.setattr("evolution.train.engines.engine.__cpu_features__", {"AVX512BF16": True})
    monkeypatch.setattr("tensorflow.config.get_visible_devices", lambda kind: [])
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", flag)
    assert get_engine_class().get_device().bfloat16 is expected
