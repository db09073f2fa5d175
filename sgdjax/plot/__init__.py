"""Plots. Each takes an optional matplotlib axis and returns it."""
