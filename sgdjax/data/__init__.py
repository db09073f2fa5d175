"""Read built-in data sets, LIBSVM files, tables and NumPy archives."""

from sgdjax.data.dataset import Dataset
from sgdjax.data.load import load_data

__all__ = ["Dataset", "load_data"]
