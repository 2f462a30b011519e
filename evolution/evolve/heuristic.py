"""A training-free estimate of the final quality of a network, which a short trial cannot show.

In a few steps, small and shallow networks learn fastest. Over a whole budget, they lose.
"""

import itertools
import math
from dataclasses import dataclass

from evolution.plan.merging import PROJECTION
from evolution.plan.plan import Plan, Step

# A training step's cost beyond its FLOPs, in FLOPs that would take as long on a CPU.
_COST_PER_ACTIVATION = 100
_COST_PER_LAYER = 3e6
_NEWTON_SCHULZ_FLOPS = 12
_VECTOR_WIDTH = 16  # Fewer channels take as long as this many.

_LARGE_SAMPLE_COUNT = 10_000  # With fewer, data limits a network sooner than its size does.
_PARAMS_PER_SAMPLE = 15
_TARGET_DEPTH = 7
_COST_TOLERANCE = 1.1


@dataclass(frozen=True)
class ArchitectureHeuristic:
    """Scores how well a Plan suits a budget that is best spent on steps of ``target_cost``.

    A score is an expected decrease of the log of the final loss. Only differences count.
    """

    target_cost: float
    batch_size: int
    sample_count: int
    cost_only: bool = False

    def __call__(self, plan: Plan) -> float:
        cost_ratio = estimate_step_cost(plan, self.batch_size) / self.target_cost
        cost_penalty = 0.3 * max(0.0, math.log(cost_ratio / _COST_TOLERANCE))
        if (
            self.cost_only or len(plan.input_shape) == 1
        ):  # A table gains from neither depth nor size.
            return -cost_penalty
        layers, params, flops = _measure_backbone(plan)
        targets = (
            (0.08, 3 * self.batch_size * flops / self.target_cost),
            (0.06, params / (_PARAMS_PER_SAMPLE * self.sample_count)),
            (0.2, layers / _TARGET_DEPTH),
            (0.15, _compute_receptive_field(plan)),
            (0.2, 2 * _compute_bottleneck_ratio(plan)),
        )
        shortfall = sum(-slope * math.log(min(1, fraction + 1e-4)) for slope, fraction in targets)
        return -cost_penalty - shortfall * min(1, self.sample_count / _LARGE_SAMPLE_COUNT)


def estimate_step_cost(plan: Plan, batch_size: int) -> float:
    """Return the cost of one training step on ``batch_size`` samples, in FLOP equivalents."""
    values = sum(map(_count_activations, plan.steps))
    sample_cost = 3 * plan.flops + _COST_PER_ACTIVATION * values
    fixed_cost = _COST_PER_LAYER * len(plan.steps) + _estimate_optimizer_cost(plan)
    return batch_size * sample_cost + fixed_cost


def _count_activations(step: Step) -> int:
    *extent, width = step.shape
    if step.placement not in ("input", "stem"):
        width = _VECTOR_WIDTH * math.ceil(width / _VECTOR_WIDTH)
    return step.batch_factor * math.prod(extent) * width


def _estimate_optimizer_cost(plan: Plan) -> float:
    """Return the FLOPs of Muon, which orthogonalizes each kernel that a normalization follows."""
    return sum(
        _NEWTON_SCHULZ_FLOPS * step.params * min(step.shape[-1], step.params / step.shape[-1])
        for step, following in itertools.pairwise(plan.steps)
        if following.kind == "BatchNormalization"
    )


def _measure_backbone(plan: Plan) -> tuple[int, float, float]:
    """Return the layer count, parameters and FLOPs of the deepest path through ``plan``.

    Side branches and unbalanced layer sizes contribute little accuracy, so the totals are those of
    as many layers of the geometric mean size, each discounted for its width imbalance.
    """
    paths = [(0, 0.0, 0.0)]
    for step in plan.steps[1:]:
        layers, params, flops = max(paths[index] for index in step.inputs)
        if step.adds_depth and step.placement != "head":
            imbalance = abs(math.log(step.shape[-1] / plan.steps[step.inputs[0]].shape[-1])) / 2
            params += math.log(step.params) - imbalance * bool(layers)
            flops += math.log1p(step.flops) - imbalance * bool(layers)
            layers += 1
        paths.append((layers, params, flops))
    layers, params, flops = paths[-1]
    params, flops = (layers * math.exp(total / max(1, layers)) for total in (params, flops))
    return layers, params, flops


def _compute_bottleneck_ratio(plan: Plan) -> float:
    """Return the smallest fraction of channels that a projection before a sum keeps."""
    projections = (step for step in plan.steps if step.role == PROJECTION)
    return min((s.shape[-1] / plan.steps[s.inputs[0]].shape[-1] for s in projections), default=1)


def _compute_receptive_field(plan: Plan) -> float:
    """Return the receptive field along the first axis, as a fraction of the input's length."""
    fields = [0.0]
    for step in plan.steps[1:]:
        window = step.arguments.get("kernel_size", step.arguments.get("pool_size", 1))
        taps = window[0] if isinstance(window, tuple | list) else window
        increment = (taps - 1) / plan.steps[step.inputs[0]].shape[0]
        fields.append(max(fields[index] for index in step.inputs) + increment)
    return fields[-1] + 1 / plan.input_shape[0]
