"""Environment variables that make every Keras backend allocate GPU memory on demand."""

# By default, TensorFlow and JAX preallocate most of a GPU's memory. PyTorch does not.
MEMORY_ON_DEMAND = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
