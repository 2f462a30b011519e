import cloudpickle
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from evolution import neat


class Endless(gymnasium.Env):
    def __init__(self, action_space):
        self.action_space = action_space
        self.observation_space = spaces.Dict(room=spaces.Discrete(3), heat=spaces.Box(0, 1, (2,)))
        self.seen = {"room": 1, "heat": np.zeros(2, "f4")}

    def reset(self, *, seed=None, options=None):
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.seen, 1.0, False, False, {}


@pytest.mark.parametrize(
    ("space", "outputs", "action"),
    [
        (spaces.Discrete(3, start=5), [0.1, 0.9, 0.2], 6),
        (spaces.MultiBinary(2), [-0.1, 0.1], [0, 1]),
        (spaces.MultiDiscrete([2, 3]), [0.9, 0.1, 0.1, 0.2, 0.3], [0, 2]),
        (spaces.Box(-2, 2, (3,)), [-1.0, 0.5, 5.0], [-2, 1, 2]),
    ],
)
def test_outputs_are_decoded_to_actions(space, outputs, action):
    task = neat.GymTask(lambda: Endless(space), max_steps=7)
    assert (task.inputs, task.outputs) == (5, len(outputs))
    neurons = [(5 + index, "linear", value) for index, value in enumerate(outputs)]
    network = neat.Genome(5, len(outputs), neurons=neurons).network()
    np.testing.assert_array_equal(task.act(network, task.env.seen), action)
    assert task(network, 0) == 7


@pytest.mark.parametrize(
    ("activation", "bias", "action"),
    [
        ("sigmoid", 0, 0),
        ("tanh", 0, 0),
        ("tanh", -20, -2),
        ("sin", -np.pi / 6, -1),
        ("clamped", 0.5, 1),
        ("gauss", 0, 2),
        ("linear", 0, 0),
        ("relu", 0.25, -1),
        ("clipped_to_three", 1.5, 1),
    ],
)
def test_the_activation_range_maps_to_the_action_range(activation, bias, action):
    if activation not in neat.ACTIVATIONS:
        neat.add_activation(activation, lambda x: min(max(x, -3.0), 3.0))
    network = neat.Genome(3, 1, neurons=[(3, activation, bias)]).network()
    assert neat.GymTask("Pendulum-v1").act(network, np.zeros(3)) == pytest.approx(action, abs=1e-6)


@pytest.mark.parametrize("environment", ["Endless-v0", lambda: gymnasium.make("Endless-v0")])
def test_a_pickled_task_registers_its_environment_and_overrides_the_time_limit(environment):
    options = {"kwargs": {"action_space": spaces.Discrete(2)}, "disable_env_checker": True}
    gymnasium.register("Endless-v0", f"{__name__}:Endless", max_episode_steps=5, **options)
    network = neat.Genome(5, 2).network()
    assert neat.GymTask(environment)(network, 0) == 5
    pickled = cloudpickle.dumps(neat.GymTask(environment, max_steps=8))
    del gymnasium.registry["Endless-v0"]  # As in a new worker process.
    assert cloudpickle.loads(pickled)(network, 0) == 8
    del gymnasium.registry["Endless-v0"]


def test_an_episode_depends_on_its_seed_alone():
    task, network = neat.GymTask("Pendulum-v1"), neat.Population(3, 1, recurrent=True).ask()[0]
    assert task(network, 1) == task(network, 1) != task(network, 2)


def test_invalid_task_raises():
    with pytest.raises(ValueError, match="bounded Box"):
        neat.GymTask(lambda: Endless(spaces.Box(-np.inf, np.inf, (1,))))
    with pytest.raises(ValueError, match="needs inputs=4 and outputs=2"):
        neat.evolve(neat.GymTask("CartPole-v1"), inputs=4, outputs=1)
