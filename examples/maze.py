"""Steer a robot through a deceptive maze, by novelty and by fitness alone.

    python -m examples.maze [--seed N] [--generations N] [--picture FILE] [-o DIRECTORY]

The map and the robot follow the hard maze of Lehman and Stanley (2011). The way out first leads
away from the goal, while a dead end leads straight toward it.
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numba import njit

from evolution import neat

# Each wall is (x, y, x, y), and y points down.
WALLS = (
    (5, 5, 5, 200),
    (5, 200, 200, 200),
    (200, 200, 200, 5),
    (200, 5, 5, 5),
    (5, 49, 57, 53),
    (56, 54, 56, 157),
    (57, 106, 158, 162),
    (77, 200, 108, 164),
    (5, 80, 33, 121),
    (200, 146, 87, 91),
    (56, 55, 133, 30),
)
START, GOAL, GOAL_RADIUS = (36.0, 184.0), (31.0, 20.0), 5.0
RADIUS, SENSOR_RANGE, STEPS, TOP_SPEED, TOP_TURN = 8.0, 100.0, 400, 3.0, 3.0
RAYS = np.radians([-90, -45, 0, 45, 90, 180])
INPUTS, OUTPUTS = len(RAYS) + 4, 2
GENERATIONS = 500


class Robots(NamedTuple):
    """The state of all robots, as one array per field. ``cos`` and ``sin`` give the heading."""

    x: np.ndarray
    y: np.ndarray
    cos: np.ndarray
    sin: np.ndarray
    turn: np.ndarray  # In degrees a step.
    speed: np.ndarray

    @classmethod
    def create_at_start(cls, count):
        return cls(*(np.full(count, value) for value in (*START, 1.0, 0.0, 0.0, 0.0)))


# Robots move in step, and the inner loops run over them, so that the compiler can vectorise.
compiled = njit(error_model="numpy", fastmath=True)


@compiled
def read_sensors(robots, observations):
    """Fill ``observations`` (inputs, robots): the range finders, then the goal's quadrant."""
    x, y, cos, sin = robots.x, robots.y, robots.cos, robots.sin
    for ray in range(len(RAYS)):
        ray_cos, ray_sin, ranges = math.cos(RAYS[ray]), math.sin(RAYS[ray]), observations[ray]
        for i in range(len(x)):
            ranges[i] = 1.0
        for left, top, right, bottom in WALLS:
            width, height = right - left, bottom - top
            for i in range(len(x)):
                dx, dy = cos[i] * ray_cos - sin[i] * ray_sin, sin[i] * ray_cos + cos[i] * ray_sin
                to_x, to_y, scale = left - x[i], top - y[i], 1 / (dx * height - dy * width + 1e-30)
                distance = (to_x * height - to_y * width) * scale / SENSOR_RANGE
                along = (to_x * dy - to_y * dx) * scale
                hits = (distance >= 0) & (along >= 0) & (along <= 1)
                ranges[i] = min(ranges[i], distance if hits else 1.0)
    for i in range(len(x)):
        to_x, to_y = GOAL[0] - x[i], GOAL[1] - y[i]
        ahead, aside = to_x * cos[i] + to_y * sin[i], to_y * cos[i] - to_x * sin[i]
        observations[-4, i], observations[-3, i] = ahead > abs(aside), aside > abs(ahead)
        observations[-2, i], observations[-1, i] = -ahead > abs(aside), -aside > abs(ahead)


@compiled
def move_robots(robots, actions):
    """Apply ``actions`` to each turn rate and speed. Robots stop at walls and at the goal."""
    x, y, cos, sin, turn, speed = robots
    for i in range(len(x)):
        turn[i] = min(max(turn[i] + actions[i, 0] - 0.5, -TOP_TURN), TOP_TURN)
        speed[i] = min(max(speed[i] + actions[i, 1] - 0.5, -TOP_SPEED), TOP_SPEED)
        next_x, next_y = x[i] + speed[i] * cos[i], y[i] + speed[i] * sin[i]
        is_blocked = (x[i] - GOAL[0]) ** 2 + (y[i] - GOAL[1]) ** 2 <= GOAL_RADIUS**2
        for left, top, right, bottom in WALLS:
            width, height, dx, dy = right - left, bottom - top, next_x - left, next_y - top
            along = min(max((dx * width + dy * height) / (width**2 + height**2), 0.0), 1.0)
            is_blocked |= (dx - along * width) ** 2 + (dy - along * height) ** 2 < RADIUS**2
        if not is_blocked:
            x[i], y[i] = next_x, next_y
        by_cos, by_sin = math.cos(math.radians(turn[i])), math.sin(math.radians(turn[i]))
        cos[i], sin[i] = cos[i] * by_cos - sin[i] * by_sin, sin[i] * by_cos + cos[i] * by_sin


def simulate_routes(networks):
    """Return each robot's position after each step, with shape (steps, 2, robots)."""
    robots, observations = Robots.create_at_start(len(networks)), np.empty((INPUTS, len(networks)))
    routes = np.empty((STEPS, 2, len(networks)))
    for positions in routes:
        read_sensors(robots, observations)
        move_robots(robots, networks.step(observations.T))
        positions[0], positions[1] = robots.x, robots.y
    return routes


def evaluate_robots(networks):
    """Return the scores (distances to the goal) and the behaviors (final positions)."""
    final_positions = simulate_routes(networks)[-1].T.copy()
    return np.hypot(*(final_positions - GOAL).T), final_positions


def run_search(weight, seed, generations=GENERATIONS, directory=None):
    """Return the result and all final positions. ``weight=0`` selects by fitness alone."""
    visited = [np.empty((0, 2))]

    def compute_fitness(networks):
        distances, final_positions = evaluate_robots(networks)
        visited.append(final_positions)
        return distances, final_positions

    result = neat.evolve(
        compute_fitness,
        inputs=INPUTS,
        outputs=OUTPUTS,
        novelty=neat.Novelty(weight=weight),
        batch=True,
        direction="minimize",
        target=GOAL_RADIUS,
        generations=generations,
        seed=seed,
        directory=directory,
        verbose=False,
    )
    return result, np.vstack(visited)


def format_result(result):
    outcome = "solved" if result.stop_reason == "target" else f"{result.best.score:.0f} short"
    return f"{outcome} after {result.evaluations:,} robots"


def save_plot(runs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    for axes, (name, (result, final_positions)) in zip(
        figure.subplots(1, 2), runs.items(), strict=True
    ):
        route = simulate_routes(neat.Networks([result.best.genome]))[:, :, 0]
        for wall in WALLS:
            axes.plot(wall[::2], wall[1::2], color="black")
        axes.scatter(
            *final_positions.T, s=3, color="#2166ac", alpha=0.35, lw=0, label="where a robot ended"
        )
        axes.plot(*route.T, color="#d6452f", label="the best robot")
        axes.plot(*START, "o", color="#1a9850", ms=9, label="start")
        axes.plot(*GOAL, "*", color="#f0a500", ms=15, label="goal")
        axes.set(title=f"{name}: {format_result(result)}", aspect="equal", ylim=(205, 0))
        axes.set_axis_off()
    keys = axes.get_legend_handles_labels()
    legend = figure.legend(*keys, loc="outside lower center", ncols=4, frameon=False)
    legend.legend_handles[0].set(sizes=[20], alpha=1)
    figure.savefig(path, bbox_inches="tight")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--generations", type=int, default=GENERATIONS)
    parser.add_argument("--picture", help="a .png file that shows where the robots went")
    parser.add_argument("-o", "--directory", type=Path, help="where to save the two runs")
    options, runs = parser.parse_args(arguments), {}
    for name, weight in ("Novelty", 1), ("Fitness", 0):
        directory = options.directory and options.directory / name.lower()
        print(f"{name}: ", end="", flush=True)
        runs[name] = run_search(weight, options.seed, options.generations, directory)
        print(format_result(runs[name][0]))
    if options.picture:
        save_plot(runs, options.picture)


if __name__ == "__main__":
    main()
