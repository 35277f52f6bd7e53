"""Decides how `explain` looks at a running job."""
