"""Datasets of skies: one schema, HDF5 or TFRecord, written and read without holding them."""

from resunet_cmb.common.io.datasets.header import Header
from resunet_cmb.common.io.datasets.reading import Dataset, open_dataset
from resunet_cmb.common.io.datasets.writing import write_dataset

__all__ = ["Dataset", "Header", "open_dataset", "write_dataset"]
