"""Hooks through which a program observes a run of any mode, and may stop it."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from evolution.core.budget import StopReason

if TYPE_CHECKING:
    from evolution.evolve.trial import Trial


class Callback:
    """The base class of ``callbacks=`` in ``search``, ``neat.evolve`` and ``weights.evolve``.

    Override the hooks that you need. They run in the calling process, after the event has been
    recorded. A hook that returns ``True`` stops the run: the result is the best so far, with the
    stop reason ``"callback"``, and the same call resumes. An exception in a hook propagates.

    Example:
        >>> class StopAtScore(Callback):
        ...     def on_new_best(self, score):
        ...         return score > 0.95
        >>> StopAtScore().on_new_best(0.97)
        True
    """

    def on_run_begin(self, completed_count: int, best_score: float | None) -> bool | None:
        """Called before the first trial or generation of this call.

        Args:
            completed_count: The trials or generations that a resumed run already has.
            best_score: Their best score, or ``None`` in a new run.
        """

    def on_wait(self) -> bool | None:
        """Called about four times a second while a layer search waits for its workers."""

    def on_training_progress(self, trial: "Trial", steps: int, loss: float) -> bool | None:
        """Called several times while a layer search trains a network.

        Args:
            trial: The running trial or, in final training, the complete trial that it continues.
            steps: The training steps of the network, inherited ones included.
            loss: The mean training loss since the previous call.
        """

    def on_trial_end(self, trial: "Trial") -> bool | None:
        """Called when a trial of a layer search has completed or failed.

        Args:
            trial: The trial. Its ``score`` is ``None`` if it failed.
        """

    def on_final_training_begin(self, trial: "Trial") -> bool | None:
        """Called when a layer search begins final training.

        Args:
            trial: The trial whose network trains on.
        """

    def on_final_validation(self, steps: int, score: float) -> bool | None:
        """Called each time final training is scored on the validation set.

        Args:
            steps: The training steps of the network.
            score: The validation score.
        """

    def on_generation_end(self, generation: int, metrics: Mapping[str, float]) -> bool | None:
        """Called after each generation of NEAT or weight evolution.

        Args:
            generation: The number of generations completed, counted from 1.
            metrics: The generation's values of the result's ``history``, such as ``"best"``.
        """

    def on_new_best(self, score: float) -> bool | None:
        """Called when the best model changes, after the hook of the event that produced it.

        Args:
            score: The validation score or the fitness of the new best model.
        """

    def on_run_end(self, stop_reason: StopReason) -> None:
        """Called last, unless an exception ends the run.

        Args:
            stop_reason: Why the run ended.
        """


class CallbackList:
    """Calls a hook of several callbacks, and sets ``stop_requested`` if one returns ``True``."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self._callbacks = check_callbacks(callbacks)
        self.stop_requested = False

    def call_hook(self, hook_name: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            if getattr(callback, hook_name)(*arguments):
                self.stop_requested = True


def check_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    """Return ``callbacks`` as a list, or raise ``TypeError`` if one is no ``Callback``."""
    if isinstance(callbacks, Iterable):
        callbacks = list(callbacks)
        if all(isinstance(callback, Callback) for callback in callbacks):
            return callbacks
    raise TypeError(
        f"callbacks must be a list of instances of evolution.Callback, got {callbacks!r:.200}."
    )
