"""What scripts/fuzz runs. Each module has `seeds()`, and `check(data)`, which raises if it finds a fault."""
