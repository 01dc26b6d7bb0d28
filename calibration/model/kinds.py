"""The names of the forecast kinds. `scoring/registry.py` maps each name to its scoring rules."""

# A table's `kind` column holds an index into this tuple, so append new kinds at the end.
KINDS = ("binary", "categorical", "quantile", "cdf", "sample", "mean", "median")
