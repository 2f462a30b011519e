"""Concatenates TFLite models and strips the data that runtimes do not read."""

from collections.abc import Sequence
from typing import Any

import flatbuffers  # type: ignore[import-untyped]
import numpy as np
from ai_edge_litert import schema_py_generated as schema

_ALIGNMENT = 16  # Required by the schema, because microcontrollers read weights without copying.


def join_models(parts: Sequence[bytes]) -> bytes:
    """Return one model that runs the serialized models ``parts`` in sequence.

    Internal tensors are named by index: the converter's names take hundreds of bytes per layer.
    """
    model, *later_parts = (schema.ModelT.InitFromPackedBuf(bytearray(part), 0) for part in parts)
    for part in later_parts:
        _append_model(model, part)
    main_graph = model.subgraphs[0]
    _strip_unused_data(model)
    endpoints = [
        schema.TensorMapT(b"input", main_graph.inputs[0]),
        schema.TensorMapT(b"output", main_graph.outputs[0]),
    ]
    for endpoint in endpoints:
        main_graph.tensors[endpoint.tensorIndex].name = endpoint.name
    model.signatureDefs = [schema.SignatureDefT(endpoints[:1], endpoints[1:], b"serving_default")]
    builder = _AlignedBuilder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _append_model(model: Any, part: Any) -> None:
    """Append the graph of ``part`` to ``model``, and connect it to the output of ``model``."""
    graph, part_graph = model.subgraphs[0], part.subgraphs[0]
    new_indices = {-1: -1, part_graph.inputs[0]: graph.outputs[0]}  # -1 is an omitted input.
    for index, tensor in enumerate(part_graph.tensors):
        if index not in new_indices:
            new_indices[index] = len(graph.tensors)
            graph.tensors.append(tensor)
    graph.outputs = [new_indices[part_graph.outputs[0]]]
    for operator in part_graph.operators or []:
        operator.inputs = [new_indices[index] for index in operator.inputs]
        operator.outputs = [new_indices[index] for index in operator.outputs]
    for subgraph in part.subgraphs:
        for tensor in subgraph.tensors:
            tensor.buffer += len(model.buffers)
        for operator in subgraph.operators or []:
            operator.opcodeIndex += len(model.operatorCodes)
    graph.operators += part_graph.operators or []
    model.buffers += part.buffers
    model.operatorCodes += part.operatorCodes or []
    # Loops refer to subgraphs by index. The indices stay valid because only one part has loops.
    model.subgraphs += part.subgraphs[1:]


def _strip_unused_data(model: Any) -> None:
    """Remove tensor names, metadata, and unreferenced or empty buffers from ``model``."""
    buffers = [schema.BufferT()]  # By convention, tensors without data refer to buffer 0.
    new_indices: dict[int, int] = {}
    for graph in model.subgraphs:
        for index, tensor in enumerate(graph.tensors):
            tensor.name = str(index)
            if model.buffers[tensor.buffer].data is not None and tensor.buffer not in new_indices:
                new_indices[tensor.buffer] = len(buffers)
                buffers.append(model.buffers[tensor.buffer])
            tensor.buffer = new_indices.get(tensor.buffer, 0)
            if tensor.quantization and tensor.quantization.scale is None:
                tensor.quantization = None
    model.buffers, model.metadata, model.description = buffers, None, None


class _AlignedBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """A flatbuffer builder that aligns byte vectors to ``_ALIGNMENT``."""

    def CreateNumpyVector(self, x: Any) -> Any:
        if x.dtype == np.uint8:
            self.Prep(_ALIGNMENT, x.size)
        return super().CreateNumpyVector(x)
