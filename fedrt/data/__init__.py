"""Turns built-in sets, users' files and Python objects into arrays that all ranks map."""

from fedrt.data.catalog import NAMES
from fedrt.data.dataset import Dataset, Examples
from fedrt.data.source import Source, choose, is_data

__all__ = ["NAMES", "Dataset", "Examples", "Source", "choose", "is_data"]
