"""Balance two poles on one cart, with the simulation and the networks in one numba loop.

    python -m examples.double_pole [--no-velocities] [--seed N] [--picture FILE]

The task is that of Stanley and Miikkulainen (2002). Without velocities, networks must be recurrent.
"""

import argparse
import itertools
import math

import numpy as np
from numba import njit

from evolution import neat

GRAVITY, CART_MASS, FRICTION, MAX_FORCE = 9.8, 1.0, 2e-6, 10.0
LONG_POLE, SHORT_POLE = (0.1, 0.5), (0.01, 0.05)  # Mass and half-length.
TRACK, MAX_ANGLE, TIME_STEP = 2.4, math.radians(36), 0.01
SUCCESS_STEPS, SHORT_STEPS, STARTS_TO_PASS = 100_000, 1_000, 200
RESTART_EVERY = 50
LANES = 8  # A whole vector of carts moves sooner than part of one.

# A state is (x, speed, long pole's angle, its spin, short pole's angle, its spin).
START = (0.0, 0.0, math.radians(4), 0.0, 0.0, 0.0)

compiled = njit(error_model="numpy", fastmath={"contract"})
inlined = njit(error_model="numpy", fastmath={"contract"}, forceinline=True)

SINE_SERIES = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(6))
COSINE_SERIES = tuple((-1) ** n / math.factorial(2 * n) for n in range(6))


@inlined
def evaluate_polynomial(c, x):
    """Evaluate a degree-5 polynomial. Up to 36 degrees, sine and cosine are within 1e-11."""
    square = x * x
    return c[0] + c[1] * x + square * (c[2] + c[3] * x) + square * square * (c[4] + c[5] * x)


@inlined
def compute_pole_terms(angle, angular_velocity, parameters):
    """Return a pole's effective force and mass on the cart, and its own motion terms."""
    mass, half_length = parameters
    sin, cos = (
        angle * evaluate_polynomial(SINE_SERIES, angle**2),
        evaluate_polynomial(COSINE_SERIES, angle**2),
    )
    pull = FRICTION / (mass * half_length) * angular_velocity - GRAVITY * sin
    force = (
        mass * half_length * angular_velocity * angular_velocity * sin + 0.75 * mass * cos * pull
    )
    return force, mass * (1 - 0.75 * cos * cos), cos, pull


@inlined
def compute_derivative(state, force):
    long_force, long_mass, long_cos, long_pull = compute_pole_terms(state[2], state[3], LONG_POLE)
    short_force, short_mass, short_cos, short_pull = compute_pole_terms(
        state[4], state[5], SHORT_POLE
    )
    acceleration = (force + long_force + short_force) / (CART_MASS + long_mass + short_mass)
    long_lever, short_lever = -0.75 / LONG_POLE[1], -0.75 / SHORT_POLE[1]
    # The push is known last, so it is multiplied last.
    long_acceleration = long_lever * long_cos * acceleration + long_lever * long_pull
    short_acceleration = short_lever * short_cos * acceleration + short_lever * short_pull
    return state[1], acceleration, state[3], long_acceleration, state[5], short_acceleration


@inlined
def add_scaled(s, d, time):
    return (
        s[0] + time * d[0],
        s[1] + time * d[1],
        s[2] + time * d[2],
        s[3] + time * d[3],
        s[4] + time * d[4],
        s[5] + time * d[5],
    )


@inlined
def integrate_rk4(state, force):
    a = compute_derivative(state, force)
    b = compute_derivative(add_scaled(state, a, TIME_STEP / 2), force)
    c = compute_derivative(add_scaled(state, b, TIME_STEP / 2), force)
    d = compute_derivative(add_scaled(state, c, TIME_STEP), force)
    state = add_scaled(add_scaled(state, a, TIME_STEP / 6), b, TIME_STEP / 3)
    return add_scaled(add_scaled(state, c, TIME_STEP / 3), d, TIME_STEP / 6)


@inlined
def step_state(state, force):
    """Return ``state`` after one control step of 0.02 s under ``force``."""
    return integrate_rk4(integrate_rk4(state, force), force)


@inlined
def write_observation(s, observation):
    """Write the scaled state to ``observation``. Unrolled, since tuple indexing is slow."""
    x, long, short = s[0] * (1 / TRACK), s[2] * (1 / MAX_ANGLE), s[4] * (1 / MAX_ANGLE)
    if len(observation) == 3:
        observation[0], observation[1], observation[2] = x, long, short
    else:
        observation[0], observation[2], observation[4] = x, long, short
        observation[1], observation[3], observation[5] = s[1] / 2, s[3] / 2, s[5] / 2


@inlined
def is_balanced(state):
    return abs(state[0]) <= TRACK and abs(state[2]) <= MAX_ANGLE and abs(state[4]) <= MAX_ANGLE


@compiled
def count_balanced_steps(wiring, state, limit):
    """Return the number of steps, up to ``limit``, for which the network balances the poles."""
    observation, action = np.empty(wiring.inputs), np.empty(1)
    neat.reset(wiring)
    for steps in range(limit):
        write_observation(state, observation)
        neat.activate(wiring, observation, action)
        state = step_state(state, MAX_FORCE * (2 * action[0] - 1))
        if not is_balanced(state):
            return steps
    return limit


@inlined
def read_state(s, cart):
    return s[0, cart], s[1, cart], s[2, cart], s[3, cart], s[4, cart], s[5, cart]


@inlined
def write_state(s, cart, state):
    s[0, cart], s[1, cart], s[2, cart], s[3, cart], s[4, cart], s[5, cart] = state


@compiled
def step_states(states, forces, active_count):
    """Advance the first ``active_count`` carts. The loop vectorizes only as a separate function."""
    for cart in range(-(-active_count // LANES) * LANES):
        write_state(states, cart, step_state(read_state(states, cart), forces[cart]))


@compiled
def simulate_population(wirings, size, inputs):
    """Return each network's balanced steps and its oscillation over the last 100 steps.

    It runs at most ``SHORT_STEPS``. Active carts are contiguous, so that their updates vectorize.
    """
    states, forces, network_indices = (
        np.zeros((6, size + LANES)),
        np.zeros(size + LANES),
        np.arange(size),
    )
    steps, oscillation = np.zeros(size), np.zeros((size, 100))
    observation, action, active_count = np.empty(inputs), np.empty(1), size
    for cart in range(size):
        write_state(states, cart, START)
    for step in range(SHORT_STEPS):
        for cart in range(active_count):
            write_observation(read_state(states, cart), observation)
            neat.activate_member(wirings, network_indices[cart], observation, action)
            forces[cart] = MAX_FORCE * (2 * action[0] - 1)
        step_states(states, forces, active_count)
        for cart in range(active_count - 1, -1, -1):
            s, network_index = read_state(states, cart), network_indices[cart]
            if is_balanced(s):
                steps[network_index] += 1
                oscillation[network_index, step % 100] = (
                    abs(s[0]) + abs(s[1]) + abs(s[2]) + abs(s[3])
                )
            else:
                active_count -= 1
                write_state(states, cart, read_state(states, active_count))
                network_indices[cart] = network_indices[active_count]
    return steps, oscillation


def compute_step_fitness(networks):
    steps, _ = simulate_population(networks.wirings, len(networks), networks.inputs)
    for index in np.flatnonzero(steps == SHORT_STEPS):
        steps[index] = count_balanced_steps(networks[index].wiring, START, SUCCESS_STEPS)
        if steps[index] == SUCCESS_STEPS:
            break  # This ends the run, so the others need no more.
    return steps


def compute_damping_fitness(networks):
    """Return Gruau's fitness, which penalizes oscillation of the cart and the long pole."""
    steps, oscillation = simulate_population(networks.wirings, len(networks), networks.inputs)
    damping = np.divide(0.75, oscillation.sum(axis=1), out=np.zeros(len(steps)), where=steps >= 100)
    return 0.1 * steps / SHORT_STEPS + 0.9 * damping


def check_generalization(network):
    """Return whether ``network`` lasts 100,000 steps, and 1,000 from 200 of 625 other states."""
    wiring = network.wiring
    if count_balanced_steps(wiring, START, SUCCESS_STEPS) < SUCCESS_STEPS:
        return False
    spread = np.array([-0.9, -0.5, 0.0, 0.5, 0.9])
    limits = (2.16, 1.35, math.radians(3.6), math.radians(8.6))
    starts = itertools.product(*(spread * limit for limit in limits), [0.0], [0.0])
    success_count = sum(
        count_balanced_steps(wiring, start, SHORT_STEPS) == SHORT_STEPS for start in starts
    )
    return success_count >= STARTS_TO_PASS


def solve_with_velocities(seed, generations=1000, **settings):
    """Return the successful genome or ``None``, and the number of evaluations."""
    result = neat.evolve(
        compute_step_fitness,
        inputs=6,
        outputs=1,
        batch=True,
        target=SUCCESS_STEPS,
        generations=generations,
        seed=seed,
        verbose=False,
        **settings,
    )
    return result.best.genome if result.stop_reason == "target" else None, result.evaluations


def solve_without_velocities(seed, generations=1000, restart_every=RESTART_EVERY, **settings):
    """Use ask and tell, since success is a separate test and not a score.

    The fitness uses one initial state, to which a population can overfit, so it restarts every
    ``restart_every`` generations.
    """
    seeds = np.random.default_rng(seed)
    for generation in range(generations):
        if generation % restart_every == 0:
            population_seed, tested = int(seeds.integers(2**31)), None
            population = neat.Population(3, 1, recurrent=True, seed=population_seed, **settings)
        population.tell(compute_damping_fitness(population.ask()))
        champion = population.best.genome
        if champion is not tested and check_generalization(champion.network()):
            return champion, (generation + 1) * len(population)
        tested = champion
    return None, generations * len(population)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-velocities", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", help="a .png or .svg file for the champion")
    options = parser.parse_args(arguments)
    solver = solve_without_velocities if options.no_velocities else solve_with_velocities
    print("Compiling the simulation.")
    genome, evaluations = solver(options.seed)
    print(f"{'Solved' if genome else 'Not solved'} after {evaluations} evaluations: {genome}")
    if genome and options.picture:
        genome.draw(options.picture)


if __name__ == "__main__":
    main()
