"""Reads every thread's stack from outside, with no BPF and without stopping the process."""
