"""Evolve a controller for a gymnasium environment, with discrete or continuous actions.

python -m examples.gym_control [NAME] [--time 2m] [--workers N] [--seed N] [-o DIRECTORY]
"""

import argparse

import numpy as np

from evolution import neat


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", nargs="?", default="CartPole-v1")
    parser.add_argument("--time", default="2m")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--directory", help="where to save the run and TensorBoard's events")
    options = parser.parse_args(arguments)
    task = neat.GymTask(options.name)
    result = neat.evolve(
        task,
        inputs=task.inputs,
        outputs=task.outputs,
        target=task.env.spec.reward_threshold,
        time_budget=options.time,
        workers=options.workers,
        seed=options.seed,
        directory=options.directory,
    )
    network = result.best.genome.network()
    rewards = [task(network, seed) for seed in range(20)]
    print(f"Mean reward over {len(rewards)} new episodes: {np.mean(rewards):.1f}")


if __name__ == "__main__":
    main()
