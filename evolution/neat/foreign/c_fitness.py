"""A fitness function in a C library, called in worker processes that isolate its crashes."""

import ctypes
import faulthandler
import math
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from evolution.core.errors import WorkerError
from evolution.core.validation import check_choice, check_float, check_int
from evolution.execution.worker import MessageType
from evolution.neat.foreign.c_encoding import Encoding
from evolution.neat.genes import check_counts
from evolution.neat.genome import Genome, Network, Networks
from evolution.neat.kernels.activations import ACTIVATIONS
from evolution.neat.kernels.genes import Floats, Records
from evolution.storage.run_directory import PathLike

if TYPE_CHECKING:
    from evolution.execution.pool import WorkerPool

MAX_ARRAY = 4096
_JOB_SIZE = 16
_MAX_INITIAL_CRASHES = 10  # Before any success, this many crashes raise an error.


class CFitness:
    """A fitness that calls cl-neat's ``float c_evalme(EncodedNeuron n[], int neuron_count)``.

    Use it in a ``with`` block, as ``neat.evolve(fitness, **fitness.arguments)``. The arguments from
    ``inputs`` to ``bias`` must match the library's source, since it cannot report them.

    Args:
        library: The path of the shared library. Loading it runs its code.
        inputs: The number of inputs, without the constant input whose links carry the biases.
        outputs: The number of outputs.
        max_neurons: The length of the arrays in ``EncodedNeuron``, up to 4,096. It is 100 in
            cl-neat.
        activation: The activation that the library applies to every neuron.
        bias: Whether the constant input is the ``"first"``, as in cl-neat's XOR, or the ``"last"``.
        workers: The number of processes that load the library. Pass it here, not to ``evolve``.
        timeout: The maximum duration of one call, in seconds.

    Attributes:
        failures: The number of networks that scored NaN for being too large, crashing or timing
            out.

    Raises:
        FileNotFoundError: ``library`` does not exist.
    """

    def __init__(
        self,
        library: PathLike,
        *,
        inputs: int,
        outputs: int,
        max_neurons: int,
        activation: str = "steep_sigmoid",
        bias: str = "first",
        workers: int = 1,
        timeout: float = 60.0,
    ) -> None:
        self.library = Path(library).expanduser().resolve(strict=True)
        inputs, outputs = check_counts(inputs, outputs)
        max_neurons = check_int("max_neurons", max_neurons, inputs + outputs + 2, MAX_ARRAY)
        check_choice("activation", activation, ACTIVATIONS)
        check_choice("bias", bias, ("first", "last"))
        self._encoding = Encoding(inputs, outputs, max_neurons, activation, bias)
        self._worker_count = check_int("workers", workers, low=1)
        self._timeout = check_float("timeout", timeout, 0.001, 1e6)
        self._workers: WorkerPool | None = None
        self.failures = self._crashes = self._successes = 0

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of ``neat.evolve`` under which every genome can be encoded."""
        encoding = self._encoding
        return {
            "inputs": encoding.inputs,
            "outputs": encoding.outputs,
            "batch": True,
            "max_hidden": encoding.max_hidden,
            "hidden_activations": encoding.activation,
            "output_activations": encoding.activation,
        }

    def encode(self, genome: Genome) -> Records:
        """Encode a genome, to pass it to other functions of the library.

        Args:
            genome: The genome to encode.

        Returns:
            A structured array of ``EncodedNeuron``, in topological order.

        Raises:
            GraphError: ``genome`` is too large, or uses a feature that the struct cannot represent.
        """
        return self._encoding.encode_genome(genome)

    def __enter__(self) -> Self:
        from evolution.execution.pool import WorkerPool  # Slow to import.

        work = _make_library_caller(str(self.library), self._encoding.max_neurons, self._timeout)
        self._workers = WorkerPool(work, self._worker_count)
        try:
            self._workers.map([[]])  # Only loads the library.
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._workers is not None:
            self._workers.close()
        self._workers = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("A CFitness has its own processes: give workers= to it, not to evolve.")

    def __call__(self, networks: Network | Networks) -> Any:
        """Score networks in the worker processes.

        Args:
            networks: One ``Network``, or ``Networks``.

        Returns:
            One score, or an array of scores. A failed network scores NaN.

        Raises:
            WorkerError: The library crashed or timed out on each of the first ten networks.
            RuntimeError: The call is outside the ``with`` block.
        """
        if isinstance(networks, Network):
            return self._score_genomes([networks.genome]).item()
        return self._score_genomes([network.genome for network in networks])

    def _score_genomes(self, genomes: list[Genome]) -> Floats:
        workers = self._workers
        if workers is None:
            raise RuntimeError("A CFitness works only inside `with CFitness(...) as fitness:`.")
        if workers.active_job_count:  # An earlier call was interrupted.
            workers.restart_workers(len(workers))
        scores = np.full(len(genomes), math.nan)
        pending = deque(index for index, genome in enumerate(genomes) if self._check_size(genome))
        while pending or workers.active_job_count:
            while pending and workers.active_job_count < len(workers):
                size = min(_JOB_SIZE, math.ceil(len(pending) / len(workers)))
                job = deque(pending.popleft() for _ in range(size))
                workers.submit(job, [self.encode(genomes[index]) for index in job])
            for event in workers.wait():
                # Scores arrive in order, so the first missing one identifies the crash.
                if event.message_type is MessageType.PROGRESS:
                    scores[event.tag.popleft()] = event.value
                    self._successes += 1
                elif event.message_type is MessageType.FAILED and event.tag:
                    self._record_crash(genomes[event.tag.popleft()], event.value)
                    pending.extend(event.tag)
        return scores

    def _check_size(self, genome: Genome) -> bool:
        if self._encoding.can_encode(genome):
            return True
        self.failures += 1
        if self.failures - self._crashes == 1:
            warnings.warn(
                f"{genome} is too large for max_neurons={self._encoding.max_neurons}. Such "
                "networks are not sent, and score NaN.",
                stacklevel=1,
            )
        return False

    def _record_crash(self, genome: Genome, error: Exception) -> None:
        if not isinstance(error, WorkerError):  # The library could not be loaded.
            raise error
        self.failures, self._crashes = self.failures + 1, self._crashes + 1
        cause = "\n".join([str(error), *getattr(error, "__notes__", [])]).strip()
        failed = f"c_evalme in {self.library} crashed or took over timeout={self._timeout:g} s"
        if self._crashes >= _MAX_INITIAL_CRASHES and not self._successes:
            raise WorkerError(
                f"{failed} on each of the first {self._crashes} networks. Check that inputs, "
                f"outputs and max_neurons are the library's own. {cause}"
            )
        if self._crashes == 1:
            warnings.warn(f"{failed} on {genome}. Such networks score NaN. {cause}", stacklevel=1)


def _make_library_caller(
    library: str, max_neurons: int, timeout: float
) -> Callable[[list[Records]], Iterator[float]]:
    """Return a closure that calls ``library``.

    It is pickled by value, so workers need not import numba.
    """

    def call_library(networks: list[Any]) -> Iterator[float]:
        c_evalme = ctypes.CDLL(library).c_evalme
        c_evalme.argtypes, c_evalme.restype = [ctypes.c_void_p, ctypes.c_int], ctypes.c_float
        for neurons in networks:
            array = np.zeros(
                max_neurons, neurons.dtype
            )  # The library may count on the declared length.
            array[: len(neurons)] = neurons
            faulthandler.dump_traceback_later(timeout, exit=True)
            score = c_evalme(array.ctypes.data, len(neurons))
            faulthandler.cancel_dump_traceback_later()
            yield score

    return call_library
