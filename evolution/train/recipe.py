"""The training configuration of a layer search."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from evolution.core.validation import check_choice, check_float, check_int
from evolution.data.inputs import Modality
from evolution.data.task import Task
from evolution.encoding.genes import Gene
from evolution.train.augmentation import Augmentation

HYPERPARAMETERS = "batch_size", "muon_rate", "adam_rate", "weight_decay", "label_smoothing"
"""The fields of a ``Recipe`` that may be genes. Every trial records its values of them."""

_WARMUP_FRACTION = 0.05
_WEIGHT_DECAY_SCALE = 30
_MAX_BATCH_VALUES = 1 << 22


def warm_up_and_decay(progress: float) -> float:
    """Return a factor that rises linearly to 1 at a ``progress`` of 0.05, then falls to 0."""
    return min(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION))


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a layer search trains each network.

    The first five arguments may be genes, which evolve with the architecture. Each trial has its
    values in ``trial.hyperparameters``.

    Args:
        batch_size: By default about the square root of the number of training samples, from 32
            to 512. It is smaller for very large inputs, and for short trainings on a CPU.
        muon_rate: The learning rate of Muon, which trains the kernels that batch normalization
            follows.
        adam_rate: The learning rate of Adam, which trains all other weights. It is reduced in
            layers with more than 128 inputs.
        weight_decay: As in AdamW, for the kernels that Adam trains. For tables and vectors, the
            default is a gene that starts at ``30 / sqrt(sample_count)``. Otherwise it is 0.
        label_smoothing: For classification. Probabilities are calibrated afterwards on the
            validation set.
        optimizer: A function that returns a Keras optimizer, to replace Muon and Adam.
        schedule: A function from the progress of a training, 0 to 1, to a factor on the learning
            rates. The default is a 5% linear warm-up and a linear decay.
        loss: A Keras loss, which receives one-hot labels and logits, or standardized targets. The
            default is cross-entropy or squared error.
        augment: A list of functions ``(batch, rng) -> batch``, which may be empty. With
            ``"auto"``, validation selects among flips, transpositions and shifts of images, and
            among time shifts and noise for time series.
        mixed_precision: Whether to train in bfloat16. By default images do, on a device that
            supports it. The resulting model is always float32.
        trial_steps: The number of training steps of every trial. By default it follows the budget.
        finish: With ``False`` there is no final training, and trials get the whole budget.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a value is out of range, or ``loss`` cannot take logits and one-hot labels.

    Example:
        >>> import evolution as ev
        >>> recipe = ev.Recipe(batch_size=64, adam_rate=ev.FloatRange(1e-3, 3e-2, log=True))
    """

    batch_size: int | Gene[int] | None = None
    muon_rate: float | Gene[float] = 0.08
    adam_rate: float | Gene[float] = 0.01
    weight_decay: float | Gene[float] | None = None
    label_smoothing: float | Gene[float] = 0.1
    optimizer: Callable[[], Any] | None = None
    schedule: Callable[[float], float] = warm_up_and_decay
    loss: Any = None
    augment: Literal["auto"] | Sequence[Augmentation] = "auto"
    mixed_precision: bool | None = None
    trial_steps: int | None = None
    finish: bool = True

    def __post_init__(self) -> None:
        self._check_hyperparameters()
        if self.trial_steps is not None:
            check_int("trial_steps", self.trial_steps, low=1)
        check_choice("mixed_precision", self.mixed_precision, (None, True, False))
        check_choice("finish", self.finish, (True, False))
        if not (self.optimizer is None or callable(self.optimizer)):
            raise TypeError(
                "optimizer must be a function that returns one, such as "
                f"lambda: keras.optimizers.AdamW(0.003), got {self.optimizer!r}."
            )
        loss_name = self.loss if isinstance(self.loss, str) else getattr(self.loss, "name", "")
        takes_logits = getattr(self.loss, "from_logits", False)
        if "crossentropy" in loss_name and ("sparse" in loss_name or not takes_logits):
            raise ValueError(
                "loss receives one-hot labels and logits, as "
                f"keras.losses.CategoricalCrossentropy(from_logits=True) takes; got {loss_name!r}."
            )
        if not callable(self.schedule):
            raise TypeError(f"schedule must be a function of progress, got {self.schedule!r}.")
        is_list = isinstance(self.augment, list | tuple) and all(map(callable, self.augment))
        if not is_list and self.augment != "auto":
            raise TypeError(
                f'augment must be "auto" or a list of functions, which may be empty, '
                f"got {self.augment!r}."
            )

    def _check_hyperparameters(self) -> None:
        for name in HYPERPARAMETERS:
            setting = getattr(self, name)
            if setting is None and name in ("batch_size", "weight_decay"):
                continue
            is_gene = isinstance(setting, Gene)
            if is_gene and self.optimizer and name in ("muon_rate", "adam_rate", "weight_decay"):
                raise ValueError(f"{name} cannot evolve, since optimizer replaces Muon and Adam.")
            for value in setting.boundary_values if is_gene else [setting]:
                if name == "batch_size":
                    check_int(name, value, low=1)
                else:
                    check_float(name, value, 0, 0.99 if name == "label_smoothing" else math.inf)


def choose_batch_size(task: Task) -> int:
    """Return about the square root of the training set's size, or less for large inputs."""
    by_sample_count = min(max(32, 2 ** round(math.log2(1.2 * math.sqrt(task.train.size)))), 512)
    by_memory = max(8, _MAX_BATCH_VALUES // math.prod(task.contract.input_shape))
    return min(by_sample_count, by_memory, task.train.size)


def choose_weight_decay(task: Task) -> float:
    """Return the default weight decay. Vectors need one, as they have no augmentation."""
    return _WEIGHT_DECAY_SCALE / math.sqrt(task.train.size) if task.kind is Modality.VECTOR else 0.0
