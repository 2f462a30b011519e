"""Evolve a network that pushes a bouncing ball to the right, in a simulation written in C.

python -m examples.bouncing_ball [--animation FILE.gif] [--generations N] [--seed N] [-o DIRECTORY]

It compiles bouncing_ball.c with `cc`.
"""

import argparse
import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from evolution import neat
from evolution.neat import foreign

SHAPE = {"inputs": 5, "outputs": 2, "max_neurons": 40}
STRAIGHT_PUSH = neat.Genome(5, 2, neurons=[(5, "steep_sigmoid", 9), (6, "steep_sigmoid")])
FRAMES_PER_SECOND = 20


def compile_library(directory):
    library, source = Path(directory) / "bouncing_ball.so", Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
    return library


def simulate_path(simulation, neurons):
    """Return one row per step: the ball's position, then the applied force."""
    path = np.empty((ctypes.c_int.in_dll(simulation, "steps").value, 4))
    simulation.play(neurons.ctypes, len(neurons), path.ctypes)
    return path


def save_animation(simulation, champion, straight, file):
    from matplotlib.animation import FuncAnimation, PillowWriter
    from matplotlib.figure import Figure
    from matplotlib.patches import Circle

    seconds, radius = (ctypes.c_double.in_dll(simulation, n).value for n in ("seconds", "radius"))
    simulation.ground.argtypes, simulation.ground.restype = [ctypes.c_double], ctypes.c_double
    left, bottom = np.r_[champion, straight][:, :2].min(axis=0) - 1.2
    right, top = np.r_[champion, straight][:, :2].max(axis=0) + 1.5
    figure = Figure(figsize=(9, 9 * (top - bottom) / (right - left)))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(bottom, top))
    axes.set_axis_off()
    xs = np.linspace(left, right, 500)
    axes.fill_between(xs, [simulation.ground(x) for x in xs], bottom, color="#b7e1c0")
    balls = []
    for path, color, height in (straight, "#888888", 0.82), (champion, "#2166ac", 0.91):
        (trail,) = axes.plot([], [], color=color, linewidth=1)
        label = figure.text(0.01, height, "", color=color)
        balls.append((path, trail, axes.add_patch(Circle((0, 0), radius, color=color)), label))
    arrow = axes.arrow(0, 0, 1, 0, color="#d6452f", width=0.04, head_width=0.2)

    def draw_frame(step):
        for (path, trail, ball, label), name in zip(balls, ("straight", "evolved"), strict=True):
            trail.set_data(*path[: step + 1, :2].T)
            ball.set_center(path[step, :2])
            label.set_text(f"{name} push: {path[step, 0]:.1f} m")
        x, y, push_x, push_y = champion[step]
        arrow.set_data(x=x, y=y, dx=push_x / 8, dy=push_y / 8)

    steps = np.linspace(0, len(champion) - 1, round(seconds * FRAMES_PER_SECOND), dtype=int)
    FuncAnimation(figure, draw_frame, steps).save(file, PillowWriter(FRAMES_PER_SECOND), dpi=90)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--animation", type=Path, default="bouncing_ball.gif", help="a .gif file")
    parser.add_argument("--generations", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--directory", help="where to save the run and TensorBoard's events")
    options = parser.parse_args(arguments)
    if options.animation.suffix.lower() != ".gif" or not options.animation.parent.is_dir():
        parser.error("--animation must be a .gif file in a directory that exists.")
    if shutil.which("cc") is None:
        parser.error("This example needs a C compiler named cc.")
    print("Compiling the simulation.")
    with (
        tempfile.TemporaryDirectory() as directory,
        foreign.CFitness(compile_library(directory), **SHAPE) as fitness,
    ):
        result = neat.evolve(
            fitness,
            generations=options.generations,
            seed=options.seed,
            directory=options.directory,
            **fitness.arguments,
        )
        simulation = ctypes.CDLL(fitness.library)
        champion = simulate_path(simulation, fitness.encode(result.best.genome))
        straight = simulate_path(simulation, fitness.encode(STRAIGHT_PUSH))
        save_animation(simulation, champion, straight, options.animation)
    print(f"A straight push to the right reaches {straight[-1, 0]:.2f} m.")
    print(f"The champion reaches {result.best.score:.2f} m.")
    print(f"Wrote {options.animation}")


if __name__ == "__main__":
    main()
