"""Watch a search discover weight sharing across channels, which a plain CNN lacks.

Each sample stacks four of scikit-learn's digits as channels, and its label is their sum.

python -m examples.discovery [-o DIRECTORY] [--time 2m] [--seed N]
"""

import argparse

import numpy as np

import evolution as ev

CHANNEL_COUNT = 4


def stack_digits(images, digits, sample_count, rng):
    """Return random stacks of ``images``, and the sums of their ``digits``."""
    indices = rng.integers(len(images), size=(sample_count, CHANNEL_COUNT))
    return np.moveaxis(images[indices], 1, -1).astype("uint8"), digits[indices].sum(axis=1)


def generate_data(seed):
    """Return a training set and a test set that have no digit image in common."""
    from sklearn.datasets import load_digits  # Importing it takes a second.

    digits, rng = load_digits(), np.random.default_rng(seed)
    train, test = np.split(rng.permutation(len(digits.target)), [1400])
    return (
        stack_digits(digits.images[train], digits.target[train], 30_000, rng),
        stack_digits(digits.images[test], digits.target[test], 3000, rng),
    )


class PrintTrials(ev.Callback):
    def on_trial_end(self, trial):
        if trial.score is not None:
            family = trial.genome.choices["family"]
            print(f"{trial.kind:<10} {family:<14} error {trial.score:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", help="keep the run and best.keras in this directory")
    parser.add_argument("--time", default="2m", help="such as 90s or 10m (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    print("Generating the data.")
    (x, y), test_data = generate_data(options.seed)
    result = ev.search(
        x,
        y,
        task="regression",
        test_data=test_data,
        time_budget=options.time,
        directory=options.output,
        seed=options.seed,
        callbacks=[PrintTrials()],
    )
    print(result.best.genome)


if __name__ == "__main__":
    main()
