"""The user's trained model as the first network of a search."""

from typing import NamedTuple

from evolution.encoding.edge import Edge
from evolution.layers.stem_head import LAST_DENSE
from evolution.plan.plan import Plan
from evolution.train.messages import ModelState

_FINE_TUNING_MULTIPLIER = 0.1


class WarmStart(NamedTuple):
    """``trained`` is the network of ``genome``. With ``own_head``, it is the user's whole model.

    ``identity`` is a fingerprint that must match for a run to resume.
    """

    genome: Edge
    trained: ModelState
    own_head: bool
    identity: str

    def is_original_model(self, plan: Plan) -> bool:
        """Return whether ``plan`` is the user's model, unchanged."""
        return self.own_head and plan.fingerprint == self.trained.plan.fingerprint

    def compute_learning_rate_multipliers(self, first_plan: Plan) -> dict[str, float]:
        """Return a factor on the learning rate of each pretrained step, by its key.

        It grows with the fraction of parameters that was pruned to make ``first_plan``.
        """
        plan = self.trained.plan
        pruned = max(_FINE_TUNING_MULTIPLIER, 1 - first_plan.param_count / plan.param_count)
        return {
            step.key: _FINE_TUNING_MULTIPLIER if step.spec.is_opaque else pruned
            for step in plan.steps
            if step.key != LAST_DENSE
        }

    def describe_import(self, first_plan: Plan) -> str:
        """Return a sentence on how the user's model became ``first_plan``."""
        plan = self.trained.plan
        clauses = [f"Starting from your model: {plan.param_count:,} parameters"]
        if fixed_count := sum(step.params for step in plan.steps if step.spec.is_opaque):
            clauses.append(f"{fixed_count:,} of them in layers that keep their shape")
        if not self.own_head:
            clauses.append("with a new head")
        if first_plan.param_count < plan.param_count:
            clauses.append(f"cut down to {first_plan.param_count:,}")
        return ", ".join(clauses) + "."
