"""The loop of a layer search, and the only writer of its state."""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

from evolution.core.budget import Budget, StopReason
from evolution.core.errors import SearchError, WorkerError, WorkerLostError
from evolution.core.random import derive_seed
from evolution.evolve.ranking import get_sort_key
from evolution.evolve.trial import Candidate, Trial, TrialKind
from evolution.execution.pool import HEARTBEAT_TIMEOUT, WorkerPool
from evolution.execution.signals import Interrupts
from evolution.execution.worker import MessageType
from evolution.layer_search.config import ResolvedSearch
from evolution.layer_search.cost_model import Resources
from evolution.layer_search.scheduler import Scheduler
from evolution.layer_search.serialization import Completion
from evolution.layer_search.storage import SearchStorage
from evolution.monitoring.callbacks import CallbackList
from evolution.monitoring.formatting import format_count
from evolution.storage.atomic_io import is_disk_full_error
from evolution.train.messages import (
    EvaluateRequest,
    LossRecord,
    ModelState,
    TrainingResult,
    TrainRequest,
    WorkerInfoRequest,
)

_STARTUP_TIMEOUT = 600.0
_TIMEOUT_AFTER_DEADLINE = 120.0
_SUSPEND_SECONDS = 30.0
_MAX_INITIAL_FAILURES, _MAX_CONSECUTIVE_FAILURES = 5, 25
_MAX_FINAL_RETRIES = 2
_MIN_SECONDS_FOR_RESTART = 20.0
_UNUSED_GPU_WARNING = (
    "There is an NVIDIA GPU, but Keras's backend cannot use it, so the search trains on the CPU. "
    "Install a build with CUDA, such as: pip install 'tensorflow[and-cuda]'"
)


class _Job(NamedTuple):
    """A running request. Unless ``is_trial``, it is the final training of ``trial``."""

    trial: Trial
    is_trial: bool
    start_time: float


class SearchRunner:
    """Sends the scheduler's candidates to the workers, and stores and reports their results.

    With ``shares_cores``, each worker of ``pool`` already has a thread for every core.
    """

    def __init__(
        self,
        search: ResolvedSearch,
        *,
        budget: Budget,
        store: SearchStorage,
        pool: WorkerPool,
        interrupts: Interrupts,
        callbacks: CallbackList,
        log: Callable[[str], None],
        shares_cores: bool,
    ) -> None:
        self._search, self._study, self._budget = search, search.study, budget
        self._store, self._state, self._pool = store, store.state, pool
        self._interrupts, self._callbacks, self._log = interrupts, callbacks, log
        self._shares_cores = shares_cores
        self._jobs: dict[int, _Job] = {}
        self._failures: list[Exception] = []
        self._last_worker_loss_time = -math.inf
        self._pending_final_trials: list[Trial] = []
        self._final_retry_count = 0
        self._has_failed_phase = self._has_logged_augmentations = False

    def run_search(self) -> None:
        """Run trials, final training and the test. Ctrl-C is raised only if there is no model."""
        state, budget, best_model = self._state, self._budget, self._state.best_model
        state.stop_reason, state.is_complete = None, False
        self._store.save_state()
        self._callbacks.call_hook(
            "on_run_begin", len(self._study.trials), best_model and best_model.score
        )
        try:
            resources = self._start_workers()
            device = "GPU" if resources.uses_gpu else "CPU"
            self._log(
                f"Training on the {device}, in {format_count(resources.worker_count, 'worker')}."
            )
            self._scheduler = Scheduler(self._search, budget, state, resources)
            reason = self._run_trials()
            self._run_final_training()
            self._measure_test_score()
            if self._callbacks.stop_requested:
                reason = StopReason.CALLBACK
            elif not self._has_failed_phase:
                trial_count = len(self._study.trials)
                state.completion = Completion(
                    budget.seconds, budget.count, budget.elapsed, trial_count
                )
                state.is_complete = reason is not StopReason.FAILURES
        except KeyboardInterrupt:
            if not state.best_model:
                raise
            reason = StopReason.INTERRUPTED
        state.stop_reason = reason
        self._store.save_state()
        self._callbacks.call_hook("on_run_end", reason)

    def _start_workers(self) -> Resources:
        """Wait until the workers have imported Keras, to exclude that from trial budgets."""
        pool = self._pool
        requests = [WorkerInfoRequest()] * len(pool)
        infos = self._interrupts.run_interruptible(pool.map, requests, _STARTUP_TIMEOUT)
        uses_gpu = any(info.uses_gpu for info in infos)
        if pool.on_gpus and not uses_gpu:
            warnings.warn(_UNUSED_GPU_WARNING, RuntimeWarning, stacklevel=1)
            pool.disable_gpus()
            return self._start_workers()
        return Resources(
            pool.target_worker_count,
            pool.colocated_worker_count,
            uses_gpu,
            min(info.speed for info in infos),
        )

    def _restart_with_one_worker(self) -> None:
        """Cancel all jobs, and give all cores to one worker."""
        self._pool.restart_workers(1)
        self._start_workers()

    def _run_trials(self) -> StopReason:
        """Keep every worker training until the scheduler stops. There is then a best model."""
        while True:
            decision = None
            while self._pool.active_job_count < len(self._pool):
                decision = self._check_stop() or self._interrupts.run_interruptible(
                    self._scheduler.schedule_trial
                )
                if not isinstance(decision, Candidate):
                    break
                self._submit_candidate(decision)
            self._cancel_overdue_trials()
            if isinstance(decision, StopReason) and not self._pool.active_job_count:
                break
            self._poll_workers()
        if not self._state.best_model:
            error = self._failures[-1]
            raise SearchError(f"Every trial failed. The last: {error}") from error
        return decision

    def _check_stop(self) -> StopReason | None:
        has_model = bool(self._study.complete)
        if len(self._failures) >= (
            _MAX_CONSECUTIVE_FAILURES if has_model else _MAX_INITIAL_FAILURES
        ):
            return StopReason.FAILURES
        return StopReason.CALLBACK if has_model and self._callbacks.stop_requested else None

    def _cancel_overdue_trials(self) -> None:
        start_times = [job.start_time for job in self._jobs.values()]
        if start_times and self._scheduler.is_overdue(self._budget.elapsed - max(start_times)):
            self._restart_with_one_worker()
            for number in list(self._jobs):
                self._end_trial(number, WorkerError("It was still running when the time ran out."))

    def _run_final_training(self) -> None:
        """Train the selected networks on. The best model is replaced only by a better one."""
        pool, scheduler = self._pool, self._scheduler
        self._pending_final_trials = pending = scheduler.select_final_trials()
        while (pending or pool.active_job_count) and not self._callbacks.stop_requested:
            if not pending or pool.active_job_count >= len(pool):
                self._poll_workers()
                continue
            # The cheapest go first, and leave to the others the time that they do not need.
            round_count, trial = math.ceil(len(pending) / len(pool)), pending.pop(0)
            if not (scheduler.records_final_trials or self._shares_cores):
                self._merge_workers(trial)
            if candidate := scheduler.schedule_final_training(trial, round_count):
                self._submit_candidate(candidate)
        if pool.active_job_count:
            self._restart_with_one_worker()

    def _merge_workers(self, trial: Trial) -> None:
        """Give all cores to one worker, if the final training of ``trial`` justifies a restart."""
        candidate, best_model = (
            self._scheduler.schedule_final_training(trial, 1),
            self._state.best_model,
        )
        if len(self._pool) > 1 and candidate and candidate.budget and best_model:
            steps, seconds, _ = candidate.budget
            if min(steps * best_model.step_seconds, seconds) > _MIN_SECONDS_FOR_RESTART:
                self._restart_with_one_worker()

    def _measure_test_score(self) -> None:
        best_model = self._state.best_model
        assert best_model
        if best_model.test or not self._search.has_unseen_test_set:
            return
        trained = self._load_network(best_model.trial, best_model.weights_name, best_model.steps)
        request = EvaluateRequest(trained)
        try:
            (evaluation,) = self._interrupts.run_interruptible(
                self._pool.map, [request], self._get_timeout()
            )
        except Exception as error:
            self._warn_of_failure("Testing", error)
        else:
            self._state.best_model = best_model._replace(test=evaluation)

    def _submit_candidate(self, candidate: Candidate) -> None:
        """Begin to train ``candidate``, as a new trial or as the final training of its parent."""
        study, start = self._study, self._search.start
        is_trial = candidate.kind is not TrialKind.FINAL or self._scheduler.records_final_trials
        parent = self._load_parent(candidate, is_trial)
        if is_trial:
            trial = study.ask(candidate)
        else:
            assert candidate.parent is not None
            trial = study.get_trial(candidate.parent)
            self._callbacks.call_hook("on_final_training_begin", trial)
        plan, evaluate_only = study.breeder.lower(trial.genome), False
        if start and not parent:
            parent = start.trained
            evaluate_only = candidate.parent is None and start.is_original_model(plan)
        assert candidate.budget
        request = TrainRequest(
            plan=plan,
            parent=parent,
            seed=derive_seed(study.seed, trial.number, "train" if is_trial else "finish"),
            budget=candidate.budget,
            hyperparameters=study.get_hyperparameters(candidate),
            # Each family would select other augmentations, so they wait for the winner.
            augmentations=()
            if self._scheduler.is_selecting and is_trial
            else self._state.augmentations,
            best_sort_key=self._get_best_sort_key(),
            is_final=not is_trial,
            stops_early=not self._budget.seconds or self._scheduler.has_converged,
            evaluate_only=evaluate_only,
        )
        self._jobs[trial.number] = _Job(trial, is_trial, self._budget.elapsed)
        self._pool.submit(trial.number, request, self._get_timeout())

    def _load_parent(self, candidate: Candidate, is_trial: bool) -> ModelState | None:
        """Return the weights that ``candidate`` starts from, if they are stored."""
        number, state, study = candidate.parent, self._state, self._study
        if number is None or not (study.inherit or candidate.kind is TrialKind.FINAL):
            return None
        # With a time limit, final training resumes. Without one it restarts, to be reproducible.
        if not is_trial and (best_model := state.best_model):
            if (checkpoint := state.final_checkpoint) and checkpoint.trial == number:
                return self._load_network(number, checkpoint.weights_name, checkpoint.steps)
            had_final_training = best_model.steps > study.get_trial(best_model.trial).steps
            may_inherit = study.inherit or best_model.trial == number
            if self._budget.seconds and had_final_training and may_inherit:
                name, steps = best_model.weights_name, best_model.steps
                return self._load_network(best_model.trial, name, steps)
        if not self._store.has_weights(number):  # An earlier strategy may not have kept them.
            return None
        return self._load_network(number, number, study.get_trial(number).steps)

    def _load_network(self, trial_number: int, weights_name: int | str, steps: int) -> ModelState:
        # A stored Plan lacks the channel provenance that inheritance needs.
        plan = self._study.breeder.lower(self._study.get_trial(trial_number).genome)
        return ModelState(plan, self._store.load_weights(weights_name), steps)

    def _poll_workers(self) -> None:
        """Wait briefly for messages from the workers, and handle them."""
        self._callbacks.call_hook("on_wait")
        start_time = self._budget.elapsed
        messages = self._pool.wait(0.25)
        if (waited := self._budget.elapsed - start_time) > _SUSPEND_SECONDS:
            self._budget.add_elapsed(-waited)  # On some systems the clock runs during sleep.
        for message in messages:
            job, value = self._jobs[message.tag], message.value
            if is_disk_full_error(value):  # Not the candidate's fault.
                raise value
            if isinstance(value, LossRecord):
                self._callbacks.call_hook(
                    "on_training_progress", job.trial, value.steps, value.loss
                )
            elif job.is_trial:
                self._end_trial(message.tag, value)
            else:
                self._handle_final_result(
                    job.trial, value, message.message_type is not MessageType.PROGRESS
                )
        if self._interrupts.requested:  # Only now, so that what has ended is kept.
            raise KeyboardInterrupt

    def _end_trial(self, number: int, result: TrainingResult | Exception) -> None:
        study, job, now = self._study, self._jobs.pop(number), self._budget.elapsed
        times = {"seconds": now - job.start_time, "ended": now}
        if isinstance(result, TrainingResult) and not math.isfinite(result.score):
            result = WorkerError(f"The loss is {result.loss} and the score is {result.score}.")
        if isinstance(result, Exception):
            self._count_failure(job, result)
            trial = study.fail(job.trial, f"{type(result).__name__}: {result}", **times)
            self._store.save_trial(len(study.trials), trial, None, is_best=False)
            self._callbacks.call_hook("on_trial_end", trial)
            return
        self._failures.clear()
        trial = study.tell(
            job.trial,
            result.score,
            loss=result.loss,
            steps=result.trained.steps,
            step_seconds=result.step_seconds,
            **times,
        )
        self._keep_augmentations(result)
        is_best = self._is_improvement(result)
        self._store.save_trial(len(study.trials), trial, result, is_best=is_best)
        self._delete_unused_weights()
        self._callbacks.call_hook("on_trial_end", trial)
        if is_best:
            self._callbacks.call_hook("on_new_best", result.score)

    def _count_failure(self, job: _Job, error: Exception) -> None:
        is_start = job.trial.number == 0 and not self._study.complete
        if is_start and not isinstance(error, WorkerError):
            raise error  # The start is a plain network, so the cause would fail every trial.
        if not isinstance(error, WorkerLostError):
            self._failures.append(error)
        elif job.start_time >= self._last_worker_loss_time:  # A lost node's trials count once.
            self._failures.append(error)
            self._last_worker_loss_time = self._budget.elapsed

    def _handle_final_result(
        self, trial: Trial, result: TrainingResult | Exception, has_ended: bool
    ) -> None:
        """Handle an intermediate or the last ``result`` of the final training of ``trial``."""
        if has_ended:
            del self._jobs[trial.number]
        if isinstance(result, WorkerLostError) and self._final_retry_count < _MAX_FINAL_RETRIES:
            self._final_retry_count += 1
            self._pending_final_trials.append(trial)
        elif isinstance(result, Exception):
            self._warn_of_failure("Final training", result)
        elif math.isfinite(result.score):
            self._log_augmentations(result)
            if is_best := self._is_improvement(result):
                self._store.save_final_model(trial.number, result)
            if self._budget.seconds:
                self._store.save_final_checkpoint(
                    trial.number, None if has_ended else result.trained
                )
            self._delete_unused_weights()
            self._callbacks.call_hook("on_final_validation", result.trained.steps, result.score)
            if is_best:
                self._callbacks.call_hook("on_new_best", result.score)
        elif has_ended:
            self._warn_of_failure("Final training", f"The score is {result.score}.")

    def _keep_augmentations(self, result: TrainingResult) -> None:
        """Use the first augmentations that validation selects in all later trials."""
        if self._state.augmentations is None and not self._scheduler.is_selecting:
            self._state.augmentations = result.augmentations
        self._log_augmentations(result)

    def _log_augmentations(self, result: TrainingResult) -> None:
        if result.augmentations and not self._has_logged_augmentations:
            self._has_logged_augmentations = True
            self._log(f"Validation selected the augmentations: {', '.join(result.augmentations)}.")

    def _delete_unused_weights(self) -> None:
        study = self._study
        parents = study.strategy.parents(study) if study.inherit else []
        if self._scheduler.is_selecting:
            parents = study.complete
        trials = *parents, *study.pareto_front, study.best
        self._store.delete_other_weights(trial.number for trial in trials)

    def _is_improvement(self, result: TrainingResult) -> bool:
        sort_key = get_sort_key(result.score, result.loss, self._study.direction)
        return sort_key > self._get_best_sort_key()

    def _get_best_sort_key(self) -> tuple[float, float]:
        if best_model := self._state.best_model:
            return get_sort_key(best_model.score, best_model.loss, self._study.direction)
        return get_sort_key(None, None, self._study.direction)

    def _get_timeout(self) -> float:
        """Return the seconds without a message after which a worker counts as hung."""
        if not self._state.best_model:
            return HEARTBEAT_TIMEOUT
        return min(HEARTBEAT_TIMEOUT, self._budget.seconds_left + _TIMEOUT_AFTER_DEADLINE)

    def _warn_of_failure(self, phase: str, cause: object) -> None:
        self._has_failed_phase = True
        message = (
            f"{phase} failed. The best model so far is kept, and the same call retries. {cause}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
