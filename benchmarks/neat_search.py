"""How many evaluations NEAT needs to solve logic and control tasks, beside its peers.

python -m benchmarks.neat_search TASK [--seeds N] [--without LIBRARY]

The defaults were tuned on seeds above a million. This uses those from 0.
"""

import argparse
import itertools
from functools import partial

import genoxide
import numpy as np
from genoxide.problems.control import DoublePole

from benchmarks.neat_libraries import RUNNERS, Scorer, run_evolution_paper, run_interleaved
from evolution import neat
from examples import double_pole

SIZE, GENERATIONS = 150, 300
PAPER = "paper-preset"
RESTARTS = {"blind-pole": GENERATIONS, "blind-pole-restarts": double_pole.RESTART_EVERY}
LOGIC = {
    "xor": (2, lambda bits: sum(bits) % 2),
    "parity3": (3, lambda bits: sum(bits) % 2),
    "parity4": (4, lambda bits: sum(bits) % 2),
    "multiplexer6": (6, lambda bits: bits[2 + 2 * bits[0] + bits[1]]),
}


def solve_logic(task, run, seed):
    width, rule = LOGIC[task]
    table = list(itertools.product((0, 1), repeat=width))
    scorer = Scorer(np.array([rule(bits) for bits in table], float), until_solved=True)
    generations, _ = run(np.array(table, float), scorer, SIZE, GENERATIONS, seed)
    return scorer.solved, generations * SIZE


def solve_pole(solve, seed, **settings):
    genome, evaluations = solve(seed, GENERATIONS, **settings)
    return genome is not None, evaluations


def solve_pole_with_genoxide(seed):
    task, limit = DoublePole(), double_pole.SUCCESS_STEPS

    def score_generation(networks):
        steps = np.zeros(len(networks))
        for index, network in enumerate(networks):
            steps[index] = task.run(network.feed_forward().policy(scale=2.0, offset=-1.0), limit)
            if steps[index] == limit:
                break  # As in our example.
        return steps

    search = genoxide.Neat(6, 1, seed=seed)
    result = search.run(score_generation, batch=True, target=limit, generations=GENERATIONS - 1)
    return result.best_fitness >= limit, (result.generations + 1) * SIZE


def solve_blind_pole_with_genoxide(seed, restart_every):
    task, solved, calls, tested = DoublePole(velocities=False), False, 0, None

    def score_generation(networks):
        nonlocal solved, calls, tested
        policies = [network.recurrent().policy(scale=2.0, offset=-1.0) for network in networks]
        scores = np.array([task.damping_fitness(policy) for policy in policies])
        solved = scores.max() != tested and task.solved(policies[scores.argmax()])
        calls, tested = calls + 1, scores.max()
        return scores + 1e9 * solved

    while calls < GENERATIONS and not solved:
        search = genoxide.Neat(3, 1, feed_forward=False, seed=seed * GENERATIONS + calls)
        search.run(score_generation, batch=True, target=1e9, generations=restart_every - 1)
    return solved, calls * SIZE


def get_solvers(task):
    if task in LOGIC:
        runners = RUNNERS | {PAPER: run_evolution_paper}
        return {name: partial(solve_logic, task, run) for name, run in runners.items()}
    run_own, run_peer = double_pole.solve_with_velocities, solve_pole_with_genoxide
    if task in RESTARTS:
        run_own = partial(double_pole.solve_without_velocities, restart_every=RESTARTS[task])
        run_peer = partial(solve_blind_pole_with_genoxide, restart_every=RESTARTS[task])
    paper = partial(solve_pole, run_own, settings=neat.Settings.paper())
    return {"Evolution": partial(solve_pole, run_own), "genoxide": run_peer, PAPER: paper}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=[*LOGIC, "pole", *RESTARTS])
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--without", choices=[*RUNNERS, PAPER], action="append", default=[])
    options = parser.parse_args()
    chosen = {k: v for k, v in get_solvers(options.task).items() if k not in options.without}
    if options.task == "pole":
        double_pole.solve_with_velocities(options.seeds)  # Compiles before any timing.
    for library, runs in run_interleaved(chosen, options.seeds).items():
        seconds, (solved, evaluations) = runs[:, 0], runs[:, 1:].T
        print(
            f"{options.task} | {library} | {solved.sum():.0f} of {options.seeds} solved | "
            f"evaluations: mean {evaluations.mean():.0f}, median {np.median(evaluations):.0f} | "
            f"{1000 * seconds.mean():.1f} ms a run"
        )


if __name__ == "__main__":
    main()
