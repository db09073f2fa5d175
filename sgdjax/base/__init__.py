"""Precision, pytrees, random bits, settings, threads and printed tables."""
