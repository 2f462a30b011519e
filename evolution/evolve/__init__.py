"""The search over genomes. It does not depend on Keras, files or processes."""
