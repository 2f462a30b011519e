"""A Gymnasium environment as a fitness function."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from evolution.core.validation import check_int
from evolution.neat.activations import CUSTOM_ACTIVATIONS
from evolution.neat.genome import Genome, Network
from evolution.neat.kernels.genes import Floats

_DEFAULT_MAX_STEPS = 10_000
_MAX_BOUNDED_OUTPUT = 10.0
_OUTPUT_RANGES: dict[tuple[str, Any], tuple[float, float]] = {}


class GymTask:
    """A noisy fitness: ``task(network, seed)`` returns the total reward of one episode.

    Observations are flattened, with discrete ones one-hot encoded. The range of each output's
    activation maps linearly to the range of its action. An unbounded activation is clipped to
    [-1, 1], or to [0, 1] if it is never negative.

    Args:
        environment: A registered environment id, or a function that creates the environment.
        max_steps: The maximum episode length. It replaces the environment's ``TimeLimit``. By
            default it is that limit, or 10,000 if there is none.

    Attributes:
        inputs: The number of inputs that a network needs.
        outputs: The number of outputs that a network needs.
        episodes: The default of ``episodes`` in ``neat.evolve``.

    Raises:
        ImportError: Gymnasium is not installed.
        ValueError: The action space is not ``Discrete``, ``MultiDiscrete``, ``MultiBinary`` or a
            bounded ``Box`` of floats.

    Example:
        >>> task = GymTask("CartPole-v1")
        >>> task.inputs, task.outputs, task.max_steps
        (4, 2, 500)
    """

    episodes = 2

    def __init__(
        self, environment: str | Callable[[], Any], *, max_steps: int | None = None
    ) -> None:
        if not (isinstance(environment, str) or callable(environment)):
            raise TypeError(
                f"environment must be an id or a function that creates one, got {environment!r}."
            )
        self._environment = environment
        self._time_limit = None if max_steps is None else check_int("max_steps", max_steps, low=1)
        env = self.env
        env_limit = getattr(env.spec, "max_episode_steps", None)
        self.max_steps: int = self._time_limit or env_limit or _DEFAULT_MAX_STEPS
        self.inputs: int = _import_gymnasium().spaces.flatdim(env.observation_space)
        self.outputs, self._decode_action = _build_action_decoder(env.action_space)
        self._registration = _find_registration(env)

    @cached_property
    def env(self) -> Any:
        """The environment instance of this process."""
        gymnasium, source = _import_gymnasium(), self._environment
        env = wrapper = gymnasium.make(source) if isinstance(source, str) else source()
        while self._time_limit and isinstance(wrapper, gymnasium.Wrapper):
            if isinstance(wrapper, gymnasium.wrappers.TimeLimit):
                wrapper._max_episode_steps = self._time_limit  # It has no public setter.
            wrapper = wrapper.env
        return env

    def act(self, network: Network, observation: Any) -> Any:
        """Compute the action of a network.

        Args:
            network: The policy. A recurrent network advances by one step.
            observation: An observation from ``env``.

        Returns:
            An element of ``env.action_space``.
        """
        return self._build_policy(network)(observation)

    def __call__(self, network: Network, seed: int) -> float:
        """Run one episode.

        Args:
            network: The policy. Its recurrent state is reset first.
            seed: The seed of ``env.reset``.

        Returns:
            The sum of the episode's rewards.

        Raises:
            ValueError: ``network`` has the wrong number of inputs or outputs.
        """
        if (network.inputs, network.outputs) != (self.inputs, self.outputs):
            raise ValueError(
                f"This task needs inputs={self.inputs} and outputs={self.outputs}, "
                f"got {network.inputs} and {network.outputs}."
            )
        network.reset()
        env, policy, total_reward = self.env, self._build_policy(network), 0.0
        observation, _ = env.reset(seed=seed)
        for _ in range(self.max_steps):
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total_reward += float(reward)
            if terminated or truncated:
                break
        return total_reward

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "env"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._registration is not None:  # Gymnasium's registry is per process.
            _import_gymnasium().registry[self._registration.id] = self._registration

    def _build_policy(self, network: Network) -> Callable[[Any], Any]:
        """Return the function from an observation to the action of ``network``."""
        flatten = partial(_import_gymnasium().spaces.flatten, self.env.observation_space)
        ranges = [_get_output_range(name) for name in network.output_activations]
        decode_action = self._decode_action
        if set(ranges) == {(0.0, 1.0)}:  # The default sigmoid needs no rescaling at each step.
            return lambda observation: decode_action(network(flatten(observation)))
        low, high = np.transpose(ranges)
        width = high - low
        return lambda observation: decode_action((network(flatten(observation)) - low) / width)


def _get_output_range(activation: str) -> tuple[float, float]:
    """Return the cached range of ``activation``. Registering the name again invalidates it."""
    key = activation, CUSTOM_ACTIVATIONS.get(activation)
    if key not in _OUTPUT_RANGES:
        _OUTPUT_RANGES[key] = _measure_output_range(activation)
    return _OUTPUT_RANGES[key]


def _measure_output_range(activation: str) -> tuple[float, float]:
    """Return the interval of outputs of ``activation`` that maps to the action range."""
    x = np.append(np.linspace(-20, 20, 40_001), [-1e9, 1e9])
    outputs = Genome(1, 1, neurons=[(1, activation)], links=[(0, 1)]).network()(x[:, None])
    low, high = round(float(np.nanmin(outputs)), 6), round(float(np.nanmax(outputs)), 6)
    if -_MAX_BOUNDED_OUTPUT <= low < high <= _MAX_BOUNDED_OUTPUT:
        return low, high
    return (-1.0 if low < 0 else 0.0), 1.0


def _find_registration(env: Any) -> Any:
    """Return the registered ``EnvSpec`` of ``env`` in a form that a worker can use, or ``None``."""
    gymnasium = _import_gymnasium()
    spec = gymnasium.registry.get(getattr(env.unwrapped.spec, "id", None))
    if spec is None or not isinstance(spec.entry_point, str):
        return spec
    # A worker cannot import "__main__:MyEnv", but cloudpickle sends the class itself.
    return replace(spec, entry_point=gymnasium.envs.registration.load_env_creator(spec.entry_point))


def _build_action_decoder(space: Any) -> tuple[int, Callable[[Floats], Any]]:
    """Return the output count for ``space``, and a function from outputs in [0, 1] to an action."""
    spaces = _import_gymnasium().spaces
    if isinstance(space, spaces.Discrete):
        return int(space.n), lambda outputs: int(space.start + outputs.argmax())
    if isinstance(space, spaces.MultiBinary):

        def threshold_outputs(outputs: Floats) -> Any:
            return (outputs > 0.5).astype(np.int8).reshape(space.shape)

        return math.prod(space.shape), threshold_outputs
    if isinstance(space, spaces.MultiDiscrete):
        *split_indices, output_count = np.cumsum(space.nvec).tolist()

        def select_choices(outputs: Floats) -> Any:
            choices = [group.argmax() for group in np.split(outputs, split_indices)]
            return (space.start + np.reshape(choices, space.shape)).astype(space.dtype)

        return output_count, select_choices
    if isinstance(space, spaces.Box) and space.is_bounded() and space.dtype.kind == "f":

        def scale_outputs(outputs: Floats) -> Any:
            action = space.low + (space.high - space.low) * outputs.reshape(space.shape)
            return action.astype(space.dtype).clip(space.low, space.high)

        return math.prod(space.shape), scale_outputs
    raise ValueError(
        "The action space must be Discrete, MultiDiscrete, MultiBinary or a bounded Box of floats, "
        f"got {space}. Wrap the environment to convert it."
    )


def _import_gymnasium() -> Any:
    try:
        import gymnasium
    except ImportError as error:
        raise ImportError("GymTask needs gymnasium: pip install gymnasium") from error
    return gymnasium
