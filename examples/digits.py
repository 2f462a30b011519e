"""Evolve a network for scikit-learn's handwritten digits. It needs no download, and about a minute.

python -m examples.digits [-o DIRECTORY] [--time 1m] [--trials N] [--seed N]
"""

import argparse

import evolution as ev


def load_data():
    from sklearn.datasets import load_digits  # Importing it takes a second.
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    return train_test_split(digits.images, digits.target, test_size=12, random_state=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", help="keep the run and best.keras in this directory")
    parser.add_argument("--time", default="1m", help="such as 90s or 10m (default: %(default)s)")
    parser.add_argument("--trials", type=int, help="the maximum number of trials")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    print("Loading the digits.")
    x, x_new, y, y_new = load_data()
    result = ev.search(
        x,
        y,
        time_budget=options.time,
        trials=options.trials,
        directory=options.output,
        seed=options.seed,
        constraints=[ev.MaxParams(100_000)],
    )
    print("New digits:", *y_new)
    print("Predicted: ", *result.predict(x_new))


if __name__ == "__main__":
    main()
