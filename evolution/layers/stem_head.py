"""The stem and the head: the layers that a task adds before and after a genome."""

from dataclasses import dataclass, field

from evolution.encoding.leaf import OMIT_DEFAULT
from evolution.layers.basic import Dense
from evolution.layers.pooling import GlobalAveragePool
from evolution.plan.builder import Builder, Primitive, Tensor

STANDARDIZE = "standardise"  # Stored in weight keys with this spelling.
OUTPUT = "output"
LAST_DENSE = "head:kernel"
"""The key of the step whose outputs the training loss is computed on."""


@dataclass(frozen=True)
class Stem(Primitive):
    """Standardizes each input channel to mean 0 and variance 1.

    Args:
        add_channel: Whether to first append a channel axis of size 1.
        magnification: A factor per channel, applied before standardization.
        clip_limit: If set, standardized values are clipped to ``[-clip_limit, clip_limit]``.
    """

    add_channel: bool = False
    magnification: tuple[float, ...] | None = None
    clip_limit: float | None = field(default=None, metadata=OMIT_DEFAULT)

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        if self.add_channel:
            shape = (*x.shape, 1)
            x = net.add("channel", "Reshape", x, shape=shape, arguments={"target_shape": shape})
        if self.magnification:
            x = net.add("magnify", "Rescaling", x, arguments={"scale": self.magnification})
        x = net.add(STANDARDIZE, "Normalization", x, params=_count_statistics(x))
        if limit := self.clip_limit:
            x = net.add("clip_shift", "Rescaling", x, arguments={"scale": 1.0, "offset": limit})
            x = net.add("clip", "ReLU", x, arguments={"max_value": 2 * limit})
            x = net.add("clip_unshift", "Rescaling", x, arguments={"scale": 1.0, "offset": -limit})
        return x


@dataclass(frozen=True)
class Head(Primitive):
    """Global average pooling and a dense layer that outputs probabilities or target values.

    Args:
        outputs: The number of classes, labels or targets.
        classify: Whether to apply softmax.
        multilabel: Whether to apply a sigmoid to each output instead.
        skewed: For each regression target, whether its output passes through an exponential.
        cap: The upper bound of that exponential.
    """

    outputs: int
    classify: bool
    multilabel: bool = False
    skewed: tuple[bool, ...] = ()
    cap: float = 0.0

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        x = Dense(self.outputs, activation=None).lower(net, GlobalAveragePool().lower(net, x))
        if self.multilabel:
            return net.add(OUTPUT, "Activation", x, arguments={"activation": "sigmoid"})
        if self.classify:
            return net.add(OUTPUT, "Softmax", x)
        if self.skewed:
            x = self._add_exponential(net, x)
        params = _count_statistics(x)
        return net.add(OUTPUT, "Normalization", x, params=params, arguments={"invert": True})

    def _add_exponential(self, net: Builder, x: Tensor) -> Tensor:
        """Apply the capped exponential to the channels of ``x`` that are ``skewed``."""
        capped = net.add("exponential", "Activation", x, arguments={"activation": "exponential"})
        capped = net.add("cap", "ReLU", capped, arguments={"max_value": self.cap})
        if all(self.skewed):
            return capped
        mask = tuple(map(float, self.skewed))
        capped = net.add("skewed", "Rescaling", capped, arguments={"scale": mask})
        x = net.add("plain", "Rescaling", x, arguments={"scale": tuple(1 - flag for flag in mask)})
        return net.add("both", "Add", capped, x)


def _count_statistics(x: Tensor) -> int:
    """Count the weights of ``Normalization`` on ``x``: means, variances and one sample count."""
    return 2 * x.width + 1
