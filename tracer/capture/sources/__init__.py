"""Everything that a recording can capture."""
