"""Describes what the threads of a job are doing. `stacks --json` has the names of these records' fields."""

import enum
from dataclasses import dataclass, field

from tracer.model.definitions import Frame, Int64


class Wait(enum.StrEnum):
    """Names what a thread waits for. The kernel tells the first five apart, and the stack tells the rest."""

    GIL = "gil"
    LOCK = "lock"
    IO = "io"
    SLEEP = "sleep"
    OTHER = "other"
    DATALOADER = "dataloader"
    COLLECTIVE = "collective"
    GPU = "gpu"
    THREAD_POOL = "thread_pool"


class Span(enum.StrEnum):
    """Names the kinds of span that tile each thread's time in a wall-clock recording."""

    RUNNING = "running"
    HOLDING_GIL = "holding_gil"
    COLLECTING = "collecting"
    RUNNABLE = "runnable"  # It waits for a core.
    BLOCKED_GIL = "blocked_gil"
    BLOCKED_LOCK = "blocked_lock"
    BLOCKED_IO = "blocked_io"
    BLOCKED_SLEEP = "blocked_sleep"
    BLOCKED_OTHER = "blocked_other"

    @classmethod
    def blocked_on(cls, wait: Wait) -> "Span":
        return cls(f"blocked_{wait}")

    @property
    def wait(self) -> Wait | None:
        return Wait(self.removeprefix("blocked_")) if self.startswith("blocked_") else None


@dataclass
class ThreadState:
    tid: Int64
    name: str
    waits_for: Wait | None
    stack: list[Frame]  # Innermost first.
    has_gil: bool = False
    # It is false if the thread waits, with no timeout, for something that only a thread of its own process can do.
    can_wake: bool = True
    in_native_code: bool = False  # A library's code lies between its innermost Python frame and the C library.
    is_cut: bool = False
    is_scanned: bool = False
    # The last three cover the time for which it has been seen to keep this Python stack.
    unchanged_ns: Int64 = 0
    cpu_ns: Int64 = 0
    wakeups: Int64 = 0


@dataclass(frozen=True)
class Collective:
    """Holds one entry of a rank's Flight Recorder."""

    number: Int64  # Each group counts its collectives from 1.
    name: str
    sizes: tuple[Int64, ...]  # The dimensions of its inputs, one after another.
    age_ns: Int64
    is_done: bool


@dataclass
class Group:
    """Describes a process group as one of its ranks sees it."""

    name: str
    ranks: list[Int64]
    collectives: list[Collective] = field(default_factory=list)  # The last few, oldest first.

    @property
    def issued(self) -> int:
        return self.collectives[-1].number if self.collectives else 0

    @property
    def pending(self) -> Collective | None:
        return next((each for each in self.collectives if not each.is_done), None)


@dataclass
class ProcessState:
    pid: Int64
    parent_pid: Int64
    host: str
    command: str
    role: str
    rank: Int64 | None
    threads: list[ThreadState] = field(default_factory=list)
    forked: bool = False  # It has not called exec since its fork.
    is_stopped: bool = False  # By a signal or a debugger.
    wait_status: Int64 | None = None  # It has ended, and its parent has not yet collected it.
    local_ranks: Int64 | None = None  # How many ranks its launcher started on its host.
    groups: list[Group] = field(default_factory=list)
    has_flight_recorder: bool = False
    watched_ns: Int64 = 0  # From the first look at it to the last.


@dataclass
class JobState:
    processes: list[ProcessState] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
