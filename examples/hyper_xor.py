"""XOR by HyperNEAT: examples.xor with a substrate. The picture is of the champion's CPPN.

python -m examples.hyper_xor [--seed N] [--picture FILE] [-o DIRECTORY]
"""

from evolution import neat
from examples import xor

SUBSTRATE = neat.Substrate(neat.line(2), neat.Layer(neat.line(3), "tanh"), neat.line(1))


def main(arguments=None):
    xor.main(arguments, SUBSTRATE, __doc__)


if __name__ == "__main__":
    main()
