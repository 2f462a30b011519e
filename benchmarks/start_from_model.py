"""Compare shrinking a trained MNIST model with as many trials in the default search space.

python -m benchmarks.start_from_model MNIST.npz DIRECTORY train|start|default
"""

import sys
from pathlib import Path

import numpy as np

import evolution as ev

SAMPLE_COUNT, TRIAL_COUNT, MAX_PARAMS = 20_000, 3, 20_000


def train_model(x, y, test, file):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.25),
            layers.Dense(128, activation="relu"),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.002), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(x, y, batch_size=128, epochs=4, verbose=0)
    model.save(file)
    print(f"{model.count_params():,} parameters, test", model.evaluate(*test, verbose=0)[1])


def main(file, directory, arm):
    data, model_path = np.load(file), Path(directory, "trained.keras")
    x, y = data["x_train"], data["y_train"]
    test = data["x_test"], data["y_test"]
    if arm == "train":
        model_path.parent.mkdir(exist_ok=True)
        return train_model(x[:SAMPLE_COUNT], y[:SAMPLE_COUNT], test, model_path)
    return ev.search(
        x[:SAMPLE_COUNT],
        y[:SAMPLE_COUNT],
        start=model_path if arm == "start" else None,
        validation_data=(x[-3000:], y[-3000:]),
        test_data=test,
        constraints=[ev.MaxParams(MAX_PARAMS)],
        trials=TRIAL_COUNT,
        seed=0,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
