"""The process tree, fed the kernel's notices about children of this test."""

import contextlib
import signal
import struct
import subprocess

import numpy as np
import pytest
from saved_rings import DictMap

from probes import layouts
from probes.layouts import Detail
from tracer.capture.processes.tree import End, Exec, Tree
from tracer.target.process.live import LiveProcess


@pytest.fixture
def sleepers():
    started = [subprocess.Popen(["sleep", "600"]) for _ in range(2)]
    yield started
    for each in started:
        each.kill()
        each.wait()


@contextlib.contextmanager
def following(root, follows_children=True):
    followed = DictMap()
    with contextlib.closing(Tree(followed, follows_children, print)) as tree:
        tree.root = LiveProcess(root.pid)
        assert [(fork.pid, fork.time_ns) for fork in tree.follow(tree.root)] == [(root.pid, None)]
        yield tree, followed


def changes(tree, *notices, are_all_read=True):
    tree.notices.extend(np.array([notice], layouts.LIFECYCLE_RECORD).tobytes() for notice in notices)
    return list(tree.changes(lambda: are_all_read))


def test_a_fork_an_exec_and_an_end_are_reported_in_order(sleepers):
    root, child = (each.pid for each in sleepers)
    with following(sleepers[0]) as (tree, followed):
        notices = (Detail.FORK, root, 10, child, 0), (Detail.EXEC, child, 20, 0, 0), (Detail.EXIT, child, 30, 3 << 8, 0)
        fork, *rest = changes(tree, *notices)
        assert (fork.pid, fork.parent_pid, fork.time_ns, fork.how) == (child, root, 10, Detail.FORK)
        assert rest == [Exec(child, 20), End(child, 30, "exit", 3)]
        assert (list(followed), tree.root_ended) == ([struct.pack("I", root)], False)


@pytest.mark.parametrize(("by_oom_killer", "ending"), [(0, "signal"), (1, "oom_kill")])
def test_a_kill_is_told_from_an_exit(sleepers, by_oom_killer, ending):
    root = sleepers[0].pid
    with following(sleepers[0]) as (tree, _):
        assert changes(tree, (Detail.EXIT, root, 30, signal.SIGKILL, by_oom_killer)) == [End(root, 30, ending, 9)]
        assert tree.root_ended


def test_a_root_that_left_without_a_notice_still_ends(sleepers):
    with following(sleepers[0]) as (tree, _):
        sleepers[0].kill()
        sleepers[0].wait()
        # Its notice may be among those that are still to be read.
        assert not changes(tree, are_all_read=False)
        assert [(end.pid, end.ending) for end in changes(tree)] == [(sleepers[0].pid, "unknown")]


def test_a_child_that_is_not_followed_is_reported_once(sleepers):
    root, child = (each.pid for each in sleepers)
    with following(sleepers[0], follows_children=False) as (tree, _):
        [fork] = changes(tree, (Detail.FORK, root, 10, child, 0), (Detail.EXIT, child, 30, 0, 0))
        assert (fork.pid, fork.process) == (child, None)
