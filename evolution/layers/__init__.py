"""The primitive edges. Arguments are spelled as in Keras, and any of them may be a gene."""

from typing import TYPE_CHECKING

from evolution.core.validation import format_suggestion
from evolution.layers.basic import (
    Activation,
    BatchNormalization,
    Dense,
    Dropout,
    Flatten,
    Identity,
    LayerNormalization,
)
from evolution.layers.convolution import Conv, DepthwiseConv, PointwiseConv, SeparableConv, Whiten
from evolution.layers.keras_layer import Keras
from evolution.layers.pooling import (
    AveragePool,
    GlobalAveragePool,
    GlobalMaxPool,
    MaxPool,
    UpSampling,
)
from evolution.layers.reshaping import AsSequence, Map, Transpose
from evolution.layers.sequence import GRU, LSTM, Embedding, MultiHeadAttention, PositionFeatures
from evolution.plan.builder import Absent

__all__ = [
    "GRU",
    "LSTM",
    "Absent",
    "Activation",
    "AsSequence",
    "AveragePool",
    "BatchNormalization",
    "Conv",
    "Dense",
    "DepthwiseConv",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "Identity",
    "Keras",
    "LayerNormalization",
    "Map",
    "MaxPool",
    "MultiHeadAttention",
    "PointwiseConv",
    "PositionFeatures",
    "SeparableConv",
    "Transpose",
    "UpSampling",
    "Whiten",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise AttributeError(f"There is no layers.{name}.{format_suggestion(name, __all__)}")
