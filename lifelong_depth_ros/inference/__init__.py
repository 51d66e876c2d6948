"""The estimator: from an image to depth that a robot may drive on."""
