"""Read built-in data sets, LIBSVM files, tables and NumPy archives."""

from .dataset import Dataset
from .load import load_data

__all__ = ["Dataset", "load_data"]
