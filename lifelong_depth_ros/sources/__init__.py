"""Bags, data sets, pictures and the simulated robot."""
