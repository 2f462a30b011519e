"""Evolve the weights of a digit classifier, with no gradients.

python -m examples.evolve_weights [--data MNIST.npz] [--hidden 800] [--strategy pbil] [-o DIRECTORY]
"""

import argparse
import sys

import numpy as np

import evolution as ev

# Keras and scikit-learn take seconds to import, so they are imported after the first output.
STRATEGIES = {
    "es": lambda: ev.weights.ES(),
    "pbil": lambda: ev.weights.PBIL(),
    "keep-best": lambda: ev.weights.PBIL(elite=1),
}


def load_splits(file):
    """Return ``x_train, x_test, y_train, y_test`` from ``file``, or scikit-learn's digits."""
    if file is None:
        from sklearn.datasets import load_digits
        from sklearn.model_selection import train_test_split

        return train_test_split(*load_digits(return_X_y=True), random_state=0)
    with np.load(file) as data:
        return [data[name] for name in ("x_train", "x_test", "y_train", "y_test")]


def build_classifier(x, hidden, seed):
    import keras

    keras.utils.set_random_seed(seed)
    return keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            keras.layers.Rescaling(1 / float(x.max())),
            keras.layers.Flatten(),
            *(keras.layers.Dense(units, activation="relu") for units in hidden),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="an .npz file of x_train, y_train, x_test and y_test")
    parser.add_argument("--hidden", type=int, nargs="*", default=[], help="units of hidden layers")
    parser.add_argument("--strategy", choices=STRATEGIES, default="es")
    parser.add_argument("--time", default="10s")
    parser.add_argument("--generations", type=int, help="stop sooner, after this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--directory", help="where to save the run and TensorBoard's events")
    options = parser.parse_args(arguments)

    print("Loading the data and Keras.", file=sys.stderr)
    from sklearn.model_selection import train_test_split

    from evolution import weights

    x, x_test, y, y_test = load_splits(options.data)
    x, x_validation, y, y_validation = train_test_split(x, y, test_size=0.1, random_state=0)
    result = weights.evolve(
        build_classifier(x, options.hidden, options.seed),
        x,
        y,
        validation_data=(x_validation, y_validation),
        strategy=STRATEGIES[options.strategy](),
        time_budget=options.time,
        generations=options.generations,
        seed=options.seed,
        directory=options.directory,
    )
    print("Test set:", weights.ClassReport.of(y_test, result.model.predict_on_batch(x_test)))


if __name__ == "__main__":
    main()
