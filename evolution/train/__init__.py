"""From a Plan to a trained Keras model. ``recipe`` and ``jobs`` load without Keras."""
