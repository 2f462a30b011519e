"""Find the larger of two boxes: evolved on sheets of 11 x 11, and then run at 55 x 55.

    python -m examples.boxes [--seed N] [--generations N] [--picture FILE] [-o DIRECTORY]

The task follows Stanley, D'Ambrosio and Gauci (2009). The most active cell of the output sheet
should be the centre of the large box. Errors are distances, in cells of the 11 x 11 sheet.
"""

import argparse
import itertools
from typing import NamedTuple

import numpy as np

from evolution import neat

SIDE, FINE_SIDE, GENERATIONS = 11, 55, 100
GRID = neat.grid(SIDE, SIDE)
SUBSTRATE = neat.Substrate(GRID, neat.Layer(GRID, "linear", bias=False))


class Scenes(NamedTuple):
    images: np.ndarray  # (scenes, side, side)
    centers: np.ndarray  # (scenes, 2): the row and the column of the large box's centre

    @classmethod
    def from_placements(cls, placements):
        """Build scenes from pairs of a small box's cell and a 3 x 3 box's center."""
        images = np.zeros((len(placements), SIDE, SIDE))
        for image, (small, (row, column)) in zip(images, placements, strict=True):
            image[small] = image[row - 1 : row + 2, column - 1 : column + 2] = 1
        return cls(images, np.array([large for _, large in placements]))

    def predict_centers(self, networks, side=SIDE):
        """Return the centers that one or many ``networks`` predict at resolution ``side``."""
        zoom = side // SIDE
        images = self.images.repeat(zoom, axis=1).repeat(zoom, axis=2)
        cells = networks(images.reshape(len(images), -1)).argmax(axis=-1)
        return (np.stack(np.divmod(cells, side), axis=-1) + 0.5) / zoom - 0.5

    def compute_error(self, networks, side=SIDE):
        return np.linalg.norm(self.predict_centers(networks, side) - self.centers, axis=-1).mean(
            axis=-1
        )


def make_training_placements():
    """Return 25 small boxes, each with a large one 5 cells down, right or both, wrapped."""
    return [
        (small, tuple(np.clip(np.add(small, shift) % SIDE, 1, SIDE - 2).tolist()))
        for small in itertools.product(range(1, SIDE, 2), repeat=2)
        for shift in ((5, 0), (0, 5), (5, 5))
    ]


def sample_test_placements(count):
    """Return ``count`` placements outside the training set in which the boxes do not touch."""
    small_cells = itertools.product(range(SIDE), repeat=2)
    large_centers = itertools.product(range(1, SIDE - 1), repeat=2)
    pairs = set(itertools.product(small_cells, large_centers)) - set(make_training_placements())
    apart = sorted(pair for pair in pairs if np.abs(np.subtract(*pair)).max() > 2)
    return [apart[i] for i in np.random.default_rng(0).choice(len(apart), count, replace=False)]


TRAINING_SCENES, TEST_SCENES = (
    Scenes.from_placements(make_training_placements()),
    Scenes.from_placements(sample_test_placements(200)),
)


def evolve_cppn(seed, generations=GENERATIONS, **options):
    return neat.evolve(
        TRAINING_SCENES.compute_error,
        inputs=SIDE**2,
        outputs=SIDE**2,
        batch=True,
        direction="minimize",
        generations=generations,
        seed=seed,
        **{"substrate": SUBSTRATE, "target": 0} | options,
    )


def build_resampled_network(genome, side):
    grid = neat.grid(side, side)
    return genome.resampled(grid, grid).network()


def save_plot(networks, path):
    from matplotlib.figure import Figure

    scene = Scenes(TEST_SCENES.images[:1], TEST_SCENES.centers[:1])
    figure, extent = Figure(figsize=(8, 3), layout="constrained"), (-0.5, SIDE - 0.5) * 2
    first, *others = figure.subplots(1, 3, subplot_kw={"xticks": [], "yticks": []})
    first.imshow(scene.images[0], cmap="Greys", origin="lower")
    first.set_title("An unseen scene")
    for axes, (side, network) in zip(others, networks.items(), strict=True):
        inputs = np.kron(scene.images[0], np.ones((side // SIDE,) * 2))
        axes.imshow(network(inputs.ravel()).reshape(side, side), origin="lower", extent=extent)
        axes.plot(*scene.predict_centers(network, side)[0, ::-1], "+", color="red", ms=12)
        axes.set_title(f"The output at {side} x {side}")
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--generations", type=int, default=GENERATIONS)
    parser.add_argument("--picture", help="a .png file that shows the champion at work")
    parser.add_argument("-o", "--directory", help="where to save the run and TensorBoard's events")
    options = parser.parse_args(arguments)
    champion = evolve_cppn(
        options.seed, options.generations, directory=options.directory
    ).best.genome
    networks = {side: build_resampled_network(champion, side) for side in (SIDE, FINE_SIDE)}
    for side, network in networks.items():
        error = TEST_SCENES.compute_error(network, side)
        print(f"Error on unseen scenes at {side} x {side}: {error:.2f}")
    if options.picture:
        save_plot(networks, options.picture)


if __name__ == "__main__":
    main()
