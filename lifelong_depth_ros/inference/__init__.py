"""The estimator and its accelerated engines."""
