"""The generation loop that NEAT and weight evolution share."""
