"""Presents a trace as the public tables of docs/tables.md, for `query`, the Python API, Parquet and CSV."""
