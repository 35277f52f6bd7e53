"""`record --tensors` follows tensor objects."""
