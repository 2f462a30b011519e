"""Evolve a network for CIFAR-10 (Krizhevsky, 2009), in a hierarchical search space.

python -m examples.cifar10 -o logs [--data FILE.npz] [--time 10m] [--seed N]
tensorboard --logdir logs
"""

import argparse
import math
import sys

import numpy as np

import evolution as ev
from evolution import layers as L

# Level 1, layers. A hyperparameter is a constant, or a gene that evolves. Conv includes its
# normalization and activation, and keeps its channel count unless it is given filters.
conv = L.Conv(kernel_size=ev.Choice(3, 1))

# Level 2, a motif: a small graph that the search rewires, using only the edges listed here.
# It starts as one convolution.
motif = ev.MutableEdge([conv, L.SeparableConv(), L.Identity()], max_vertices=3, name="motif")

# Level 3, a cell: a graph of motifs, which starts as a residual block. Shared makes every use of
# it mutate together, although each has its own weights.
residual = [("input", "output", L.Identity()), ("input", "output", motif)]
cell = ev.Shared(ev.MutableEdge([motif, L.Identity()], start=residual, max_vertices=4, name="cell"))

downsampling = ev.OneOf({"max": L.MaxPool(), "average": L.AveragePool()}, name="down")


def build_stage(filters: int, name: str) -> ev.Edge:
    """Return a convolution that starts at ``filters`` channels, a pooling layer and a cell."""
    width = ev.IntRange(16, 2 * filters, step=16, start=filters)
    return ev.FixedEdge.chain(L.Conv(width), downsampling, cell, name=name)


# Level 4, the body. A FixedEdge keeps its wiring while its parts evolve. The search adds the
# input scaling and the classifier.
residual_network = ev.FixedEdge.chain(
    L.Whiten(kernel_size=2, strides=ev.Choice(1, 2)),
    build_stage(48, "early"),
    build_stage(112, "middle"),
    build_stage(192, "late"),
    L.GlobalMaxPool(),
)

attention = ev.FixedEdge.chain(L.LayerNormalization(), L.MultiHeadAttention())
block = ev.FixedEdge.chain(
    ev.FixedEdge.parallel(L.Identity(), attention),
    ev.FixedEdge.parallel(L.Identity(), L.PointwiseConv()),
)
patches = L.Conv(ev.IntRange(16, 128, step=16), 4, strides=4)
transformer = ev.FixedEdge.chain(patches, L.PositionFeatures(), block, block)

# Level 5, the families. Small versions of the options of a OneOf at the root compete first. The
# winner is sized to this machine and the budget, and evolves if there is time to spare.
SPACE = ev.OneOf({"residual": residual_network, "transformer": transformer}, name="family")


def check_activation_size(plan: ev.Plan) -> ev.Violation | None:
    """Limit the largest tensor of ``plan``. Any function of a Plan can be a constraint."""
    largest, limit = max(math.prod(step.shape) for step in plan.steps), 70_000
    return ev.Violation("the largest tensor", largest, limit) if largest > limit else None


# A network that violates a constraint is never trained.
CONSTRAINTS = [
    ev.MaxParams(1_500_000),
    ev.MaxDepth(16),
    ev.NeverFollows(L.SeparableConv, after=L.SeparableConv),
    check_activation_size,
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", required=True, help="the run directory")
    parser.add_argument("--data", help="an .npz file of x_train, y_train, x_test and y_test")
    parser.add_argument("--time", default="10m", help="such as 90s or 2h (default: %(default)s)")
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()
    print("Loading CIFAR-10.")
    try:
        (x, y), test_data = read_dataset(options.data) if options.data else download_dataset()
        ev.search(
            x,
            y,
            test_data=test_data,
            space=SPACE,
            constraints=CONSTRAINTS,
            time_budget=options.time,
            directory=options.output,
            seed=options.seed,
        )
    except (ev.EvolutionError, ValueError, OSError) as error:
        sys.exit(str(error))


def read_dataset(path: str):
    """Return the training and test sets in the ``.npz`` file at ``path``."""
    with np.load(path) as data:
        if missing := {"x_train", "y_train", "x_test", "y_test"} - set(data):
            raise ValueError(f"{path} lacks the arrays {', '.join(sorted(missing))}.")
        return (data["x_train"], data["y_train"]), (data["x_test"], data["y_test"])


def download_dataset():
    """Return the training and test sets from Keras, which caches the download."""
    import keras

    keras.config.set_image_data_format("channels_last")  # The layout that a search expects.
    # No socket timeout: it would apply to every read, and Keras discards a partial download.
    try:
        return keras.datasets.cifar10.load_data()
    except Exception as error:  # Keras raises a bare Exception when it is offline.
        raise OSError(
            f"CIFAR-10 could not be downloaded. {error}\nPass a copy with --data FILE.npz, "
            "holding x_train, y_train, x_test and y_test."
        ) from error


if __name__ == "__main__":
    main()
