"""Novelty search beside fitness alone in the maze.

python -m benchmarks.novelty [--weights 1 0] [--first-seed 0] [--seeds 40]
"""

import argparse

import numpy as np

from examples import maze


def solve_maze(weights, seeds):
    for weight in weights:
        solved = []
        for seed in seeds:
            result, _ = maze.run_search(weight, seed)
            print(f"weight {weight:g}, seed {seed}: {maze.format_result(result)}", flush=True)
            if result.stop_reason == "target":
                solved.append(result.evaluations)
        effort = f", in a median of {np.median(solved):,.0f} robots" if solved else ""
        print(f"weight {weight:g}: solved {len(solved)} of {len(seeds)}{effort}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", type=float, nargs="+", default=[1, 0])
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=40)
    options = parser.parse_args()
    solve_maze(options.weights, range(options.first_seed, options.first_seed + options.seeds))


if __name__ == "__main__":
    main()
