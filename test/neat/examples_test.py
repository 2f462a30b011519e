import itertools
import math

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from evolution import neat
from examples import double_pole, gym_control, xor


def count_generations_to_solve_parity(bits, seed, **settings):
    rows = np.array(list(itertools.product((0, 1), repeat=bits)))
    population = neat.Population(bits, 1, seed=seed, **settings)
    while population.generation < 300:
        errors = np.abs(population.ask()(rows)[:, :, 0] - rows.sum(axis=1) % 2)
        population.tell((len(rows) - errors.sum(axis=1)) ** 2)
        if (errors < 0.5).all(axis=1).any():
            break
    return population.generation


# Three bits take 9,500 on average, and a mean of 30 runs has a standard error of 2,000.
@pytest.mark.parametrize(("bits", "evaluations"), [(2, 1700), (3, 15_000)])
def test_the_defaults_solve_parity_in_few_evaluations(bits, evaluations):
    assert (
        150 * np.mean([count_generations_to_solve_parity(bits, s) for s in range(30)]) < evaluations
    )


def test_the_papers_settings_solve_xor():
    runs = [
        count_generations_to_solve_parity(2, s, settings=neat.Settings.paper()) for s in range(20)
    ]
    assert max(runs) < 300
    assert 150 * np.mean(runs) < 9000


def test_xor(capsys, tmp_path):
    xor.main(["--picture", str(tmp_path / "xor.svg")])
    lines = capsys.readouterr().out.splitlines()
    assert [round(float(line.split()[-1])) for line in lines] == [0, 1, 1, 0]
    assert (tmp_path / "xor.svg").exists()


@pytest.mark.parametrize("arguments", [[], ["--no-velocities"]])
def test_double_pole(arguments, capsys):
    double_pole.main(arguments)
    assert "\nSolved" in capsys.readouterr().out


def test_the_poles_follow_their_equations_of_motion():
    def compute_derivative(_, state, force=3.0):
        poles = [(0.1, 0.5, *state[2:4]), (0.01, 0.05, *state[4:6])]
        mass, torques = 1.0, []
        for m, half_length, angle, angular_velocity in poles:
            torques.append(2e-6 * angular_velocity / (m * half_length) - 9.8 * math.sin(angle))
            force += (
                m * half_length * angular_velocity**2 * math.sin(angle)
                + 0.75 * m * math.cos(angle) * torques[-1]
            )
            mass += m * (1 - 0.75 * math.cos(angle) ** 2)
        rates = [state[1], force / mass]
        for (_, half_length, angle, angular_velocity), torque in zip(poles, torques, strict=True):
            rates += [
                angular_velocity,
                -0.75 / half_length * (force / mass * math.cos(angle) + torque),
            ]
        return rates

    state = (0.1, -0.5, 0.6, 1.0, -0.6, 2.0)
    expected = solve_ivp(compute_derivative, (0, 0.02), state, rtol=1e-10, atol=1e-12).y[:, -1]
    np.testing.assert_allclose(double_pole.step_state(state, 3.0), expected, atol=1e-4)


def test_batched_cart_simulation_matches_single_simulations():
    networks = neat.Population(3, 1, recurrent=True, seed=0).ask()
    together, _ = double_pole.simulate_population(networks.wirings, len(networks), 3)
    alone = [
        double_pole.count_balanced_steps(network.wiring, double_pole.START, 1000)
        for network in networks
    ]
    assert together.tolist() == alone
    assert len(set(alone)) > 10


def test_gym_control(capsys):
    gym_control.main(["CartPole-v1"])
    assert float(capsys.readouterr().out.split()[-1]) > 400
