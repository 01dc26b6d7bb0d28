"""Forecasts, questions and outcomes from CSV, Parquet and JSON Lines files."""

lazy from calibd.connectors.files.loader import list_data_files
lazy from calibd.connectors.files.options import FileOptions
lazy from calibd.connectors.files.pages import read_file
lazy from calibd.connectors.files.watch import Source

__all__ = ["FileOptions", "Source", "list_data_files", "read_file"]
