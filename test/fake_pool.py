"""Simulated workers on a simulated clock, for tests of scheduling."""

import math

from evolution.data.evaluation import Evaluation
from evolution.evolve.heuristic import estimate_step_cost
from evolution.execution.worker import MessageType, WorkerMessage
from evolution.storage.atomic_io import pack_arrays
from evolution.train.messages import EvaluateRequest, ModelState, TrainingResult, WorkerInfo

MODEL = pack_arrays({})  # A resume checks that it is a whole archive.


def compute_score(simulation, request, steps):
    return steps + simulation.score_per_param * request.plan.param_count


class FakePool:
    """Simulates ``WorkerPool`` on the clock of ``simulation``."""

    on_gpus = False
    simulation = None

    def __init__(self, work, count, **_):
        self.restart_workers(count)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def __len__(self):
        return self.target_worker_count

    @property
    def active_job_count(self):
        return sum(message.message_type is MessageType.DONE for _, message in self.due)

    def restart_workers(self, count):
        self.target_worker_count, self.colocated_worker_count, self.due = count, count, []

    def map(self, requests, timeout):
        assert timeout < math.inf
        is_test = isinstance(requests[0], EvaluateRequest)
        self.simulation.now += 1 if is_test else 4
        return [
            Evaluation(0.5, None, None, 100)
            if is_test
            else WorkerInfo(False, self.simulation.speed)
        ] * len(requests)

    def submit(self, tag, request, timeout):
        simulation, budget = self.simulation, request.budget
        simulation.requests.append(request)
        cost = estimate_step_cost(request.plan, request.hyperparameters["batch_size"])
        step_seconds = simulation.step_seconds or cost / simulation.speed
        steps = max(1, int(min(budget.steps, (budget.seconds - 2) / step_seconds)))
        seconds = 2 + steps * step_seconds
        steps += request.parent.steps if request.parent else 0
        score = compute_score(simulation, request, steps)
        loss = simulation.compute_loss(request, steps)
        trained = ModelState(request.plan, {}, steps)
        result = TrainingResult(score, loss, trained, step_seconds, (), MODEL)
        value = simulation.inject_fault(request) or result
        end_time = math.inf if value == "hang" else simulation.now + seconds
        self.due.append((end_time, WorkerMessage(tag, MessageType.DONE, value)))

    def wait(self, timeout):
        self.simulation.now += 1
        ended = [message for end_time, message in self.due if end_time <= self.simulation.now]
        self.due = [pair for pair in self.due if pair[0] > self.simulation.now]
        return ended
