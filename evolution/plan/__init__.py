"""A genome lowered to a flat list of stock Keras layers, and the constraints that read it."""
