"""Reads PyTorch's own structs in a process: storages, tensors, graphs and modules."""
