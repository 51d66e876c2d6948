"""Networks, their calibration and the choice of environment."""
