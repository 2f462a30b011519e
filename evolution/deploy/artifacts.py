"""Exported files in memory, loaded back in their runtime so that they can be verified."""

import runpy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from evolution.data.contract import Contract
from evolution.data.inputs import Array
from evolution.deploy.conversion import wrap_conversion
from evolution.deploy.formats import RUNTIMES, DeviceFormat
from evolution.deploy.samples import Samples
from evolution.deploy.writing import append_manifest
from evolution.evolve.trial import Trial, find_trial
from evolution.layer_search.result import Result
from evolution.layers.keras_layer import iterate_sublayers
from evolution.plan.plan import Plan

if TYPE_CHECKING:
    import keras


class ExportSource(NamedTuple):
    """The trained ``network`` of ``plan``, which takes the array from ``Contract.encode_inputs``.

    ``takes_strings`` is whether the Keras model of a table takes its categories as strings.
    """

    plan: Plan
    contract: Contract
    network: "keras.Model"
    takes_strings: bool

    @classmethod
    def from_result(cls, result: Result, trial: Trial | int | None) -> Self:
        """Select the network of ``trial``, or the final model of ``result`` if that is ``None``."""
        from evolution.train.model import BACKBONE_NAME
        from evolution.train.preprocessing import has_string_inputs, supports_strings

        contract = result.contract
        if trial is None:
            takes_strings = supports_strings() and has_string_inputs(result.model)
            return cls(result.best.plan, contract, result.core_model, takes_strings)
        model, plan = result.model_for(trial), find_trial(result.trials, trial).plan
        network = model.get_layer(BACKBONE_NAME) if contract.table else model
        return cls(plan, contract, network, has_string_inputs(model))


class ExportArtifact(NamedTuple):
    """The main file's ``content``, and the content of the ``auxiliary_files`` by suffix.

    ``encode`` converts raw samples to the main file's input, and ``predict`` runs that file.
    """

    content: bytes
    auxiliary_files: dict[str, bytes]
    encode: Callable[[Samples], Any]
    predict: Callable[[Any], Array]


def build_artifact(
    source: ExportSource, format: str, calibration_inputs: Array | None
) -> ExportArtifact:
    """Export ``source`` in ``format``, quantized to int8 if given ``calibration_inputs``."""
    if format == "keras":
        return _build_keras_artifact(source)
    files: dict[str, bytes] = {}
    encode: Callable[[Samples], Array] = Samples.get_features
    if table := source.contract.table:
        from evolution.deploy.encoder_export import export_encoder

        files, encode = export_encoder(table, format)
    if format not in RUNTIMES:
        return _build_python_artifact(source, files, encode)
    device_format = DeviceFormat(format, int8=calibration_inputs is not None)
    content = device_format.convert_model(source.network, calibration_inputs)
    content = append_manifest(content, format, files.values())
    return ExportArtifact(content, files, encode, device_format.load_model(content))


def _build_keras_artifact(source: ExportSource) -> ExportArtifact:
    """Export ``source`` as one ``.keras`` file, which includes a table's encoder."""
    from evolution.train.preprocessing import add_preprocessor
    from evolution.train.serialization import from_bytes, to_bytes

    table, use_strings = source.contract.table, source.takes_strings
    with wrap_conversion("keras"):
        model = (
            add_preprocessor(source.network, table, text=use_strings) if table else source.network
        )
        content = append_manifest(to_bytes(model), "keras", ())
        loaded = from_bytes(content, _find_custom_classes(source.network))

    def encode_samples(samples: Samples) -> Any:
        return samples.get_columns(use_strings=use_strings) if table else samples.get_features()

    return ExportArtifact(content, {}, encode_samples, loaded.predict_on_batch)


def _build_python_artifact(
    source: ExportSource, encoder_files: dict[str, bytes], encode: Callable[[Samples], Array]
) -> ExportArtifact:
    """Export ``source`` as Python code and a weights file, in addition to ``encoder_files``."""
    from evolution.deploy.python_export import WEIGHTS_SUFFIX, generate_source

    custom_classes = _find_custom_classes(source.network)
    with tempfile.TemporaryDirectory() as directory, wrap_conversion("py"):
        path = Path(directory, "model.py")
        source.network.save_weights(path.with_suffix(WEIGHTS_SUFFIX))
        files = {WEIGHTS_SUFFIX: path.with_suffix(WEIGHTS_SUFFIX).read_bytes(), **encoder_files}
        labels = source.contract.classes
        code = generate_source(source.plan, labels, custom_classes, has_encoder=bool(encoder_files))
        path.write_bytes(content := append_manifest(f"{code}\n\n".encode(), "py", files.values()))
        loaded = runpy.run_path(str(path))["load_model"](**custom_classes)
    return ExportArtifact(content, files, encode, loaded.predict_on_batch)


def _find_custom_classes(model: "keras.Model") -> dict[str, type]:
    """Return the user-defined layer classes in ``model`` by name."""
    classes = map(type, iterate_sublayers(model))
    return {cls.__name__: cls for cls in classes if not cls.__module__.startswith("keras.")}
