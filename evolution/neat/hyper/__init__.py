"""HyperNEAT: a CPPN generates a substrate's weights (Stanley, D'Ambrosio and Gauci 2009)."""
