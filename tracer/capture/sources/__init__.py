"""Each module here is one thing that a recording can capture."""
