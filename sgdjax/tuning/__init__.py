"""Choosing among settings and methods."""
