"""Detectors that do not wait for outcomes. `series.py` builds their input, and `suite.py` lists them."""
