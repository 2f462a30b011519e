"""Evolve a network of sigmoids that computes XOR.

python -m examples.xor [--seed N] [--picture FILE] [-o DIRECTORY]
"""

import argparse

import numpy as np

from evolution import neat

INPUTS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], float)
TARGETS = np.array([0, 1, 1, 0], float)


def compute_error(network):
    return np.abs(network(INPUTS)[:, 0] - TARGETS).sum()


def main(arguments=None, substrate=None, description=__doc__):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", help="a .png or .svg file for the champion")
    parser.add_argument("-o", "--directory", help="where to save the run and TensorBoard's events")
    options = parser.parse_args(arguments)
    result = neat.evolve(
        compute_error,
        inputs=2,
        outputs=1,
        substrate=substrate,
        direction="minimize",
        target=0.1,
        seed=options.seed,
        directory=options.directory,
    )
    network = result.best.genome.network()
    for row in INPUTS:
        print(f"{row[0]:.0f} xor {row[1]:.0f} = {network(row)[0]:.3f}")
    if options.picture:
        result.best.genome.draw(options.picture)


if __name__ == "__main__":
    main()
