"""Objectives, with their constants and optima."""
