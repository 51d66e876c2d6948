"""From samples to a checked, active model."""
