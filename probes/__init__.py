"""The BPF programs, and the layouts of what they send."""
