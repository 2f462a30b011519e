import pytest
from genomes import apply_mutations, create_hierarchy
from hypothesis import given, settings
from hypothesis import strategies as st

import evolution as ev
from evolution import layers as L
from evolution.deploy import ExportError, latency_cache
from evolution.deploy.formats import DeviceFormat
from evolution.deploy.writing import append_manifest
from evolution.layers.stem_head import Head, Stem

INT8 = DeviceFormat("tflite", int8=True)
DEVICE_FORMATS = INT8, DeviceFormat("tflite"), DeviceFormat("onnx")
WIDE_RANGE = ev.IntRange(8, 256, step=8, start=256)


def build_plan(genome, shape):
    return ev.lower(genome, shape, stem=Stem(), head=Head(3, classify=len(shape) > 1))


def compute_bound(plan, device_format):
    return ev.MaxFileSize(0, device_format.name, int8=device_format.int8)(plan).value


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def conversions(monkeypatch):
    """The fingerprints of the plans that were converted."""
    fingerprints, convert = [], DeviceFormat.convert_plan
    monkeypatch.setattr(
        DeviceFormat,
        "convert_plan",
        lambda self, plan: fingerprints.append(plan.fingerprint) or convert(self, plan),
    )
    return fingerprints


@pytest.mark.parametrize("device_format", DEVICE_FORMATS, ids=str)
@settings(max_examples=3)
@given(seed=st.integers(0, 999), shape=st.sampled_from([(10, 10, 3), (20, 2)]))
def test_file_size_does_not_exceed_bound(device_format, seed, shape):
    plan = build_plan(apply_mutations(create_hierarchy(), seed, 12, shape), shape)
    content = append_manifest(
        device_format.convert_plan(plan), device_format.name, [b"encoder", b"columns"]
    )
    assert len(content) <= compute_bound(plan, device_format)


def test_image_network_bound_is_tight_without_conversion(conversions):
    residual = ev.FixedEdge.parallel(L.Identity(), L.Conv())
    stages = [edge for n in (8, 16, 32) for edge in (L.Conv(n), residual, L.MaxPool())]
    plan = build_plan(ev.FixedEdge.chain(*stages), (16, 16, 1))
    size_bound = compute_bound(plan, INT8)
    assert not conversions
    assert 0.95 * size_bound <= len(INT8.convert_plan(plan)) <= size_bound


def test_unknown_layers_are_converted_once(conversions):
    custom_layers = [
        L.Keras("Conv1D", filters=40, kernel_size=3, dilation_rate=2),
        L.LayerNormalization(),
    ]
    plan = build_plan(ev.FixedEdge.chain(*custom_layers, L.Dense(5, activation="mish")), (12, 30))
    size_bound = compute_bound(plan, INT8)
    assert compute_bound(plan, INT8) == size_bound
    assert len(conversions) == 3
    assert 0.75 * size_bound <= len(INT8.convert_plan(plan)) <= size_bound


def test_conversion_failure_raises_for_initial_plan_and_is_violation_for_child():
    recurrent, dense_plan = (
        build_plan(L.Keras("GRU", units=2), (4, 2)),
        build_plan(L.Dense(2), (4, 2)),
    )
    limit = ev.MaxFileSize(1e6, int8=True)
    with pytest.raises(ExportError, match="recurrent"):
        limit(recurrent)
    assert limit(dense_plan) is None
    assert "do not convert" in str(limit(recurrent))


def test_initial_network_shrinks_to_latency_limit_with_few_conversions(conversions):
    space, shape = ev.FixedEdge.chain(L.Conv(WIDE_RANGE), L.Conv(WIDE_RANGE)), (16, 16, 8)
    initial_latency = ev.MaxLatency(0).measure_plan(ev.lower(space, shape))
    limit = ev.MaxLatency(initial_latency / 10)
    study = ev.Study(space, ev.AgingEvolution(), input_shape=shape, constraints=[limit], seed=0)
    assert study.start.plan.flops < ev.lower(space, shape).flops / 3
    assert study.start.plan.fingerprint in conversions
    assert len(conversions) < 12


def test_cached_latency_passes_on_resume_despite_timing_noise(monkeypatch):
    plan, seconds = build_plan(L.Dense(4), (3,)), iter([0.009, 0.001, *[0.009] * 3])
    monkeypatch.setattr(latency_cache, "measure_latency", lambda *_: next(seconds))
    assert (
        ev.MaxLatency(2)(plan) is None
    )  # One initial_latency measurement does not reject the plan.
    assert ev.MaxLatency(2)(ev.Plan.from_list(plan.to_list())) is None
    assert ev.MaxLatency(1)(plan).value == pytest.approx(9.9)


@pytest.mark.parametrize("constraint", [ev.MaxFileSize, ev.MaxLatency])
def test_invalid_arguments_raise_descriptive_errors(constraint):
    with pytest.raises(TypeError, match="limit in"):
        constraint("32 KB")
    with pytest.raises(ValueError, match="Did you mean 'tflite'"):
        constraint(1, ".tflite")
    with pytest.raises(ValueError, match="int8 requires the tflite"):
        constraint(1, "onnx", int8=True)
