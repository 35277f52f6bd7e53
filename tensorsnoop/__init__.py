"""Reads tensorsnoop's traces. It needs no root, bcc or torch.

    with tensorsnoop.open("tensorsnoop.data") as trace:
        sizes = trace.arrays("allocations", "bytes")["bytes"]
        print(trace.sql("SELECT site, sum(bytes) FROM allocations GROUP BY site"))

This package is the public interface, and only ever gains names. The others are not.
"""

from tensorsnoop._trace import TABLES, Trace, open
from tracer.failures import Failure as Error

__all__ = ["TABLES", "Error", "Trace", "open"]
