"""Compiles the BPF programs, loads them into the kernel and reads their rings."""
