"""Finds the calls of backward() that mark a process's steps."""

import numpy as np

from tracer.analysis.replay.view import View
from tracer.model.schema import LAYOUTS
from tracer.model.tables import Table, join, where

# A model may call grad() often in its forward pass, which is many frames deeper than the loop's own backward().
_DEPTH_SLACK = 4


def backward_passes(view: View) -> Table:
    return join(list(view.rows("backward_passes")), LAYOUTS["backward_passes"])


def step_marks(passes: Table) -> Table:
    """Picks one of a process's calls of backward(): the commonest of those that are nearest to the loop."""
    if not len(passes):
        return passes
    outer = where(passes, passes["depth"] <= int(passes["depth"].min()) + _DEPTH_SLACK)
    callers = outer["tid"].astype(np.uint64) << 32 | outer["caller"]
    distinct, counts = np.unique(callers, return_counts=True)
    return where(outer, callers == distinct[counts.argmax()])
