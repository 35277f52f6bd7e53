"""What rows refer to by number: frames, stacks and processes. All of it is plain data."""

import enum
from dataclasses import dataclass, field


class Origin(enum.StrEnum):
    """Whose code a frame is."""

    USER = "user"
    PACKAGE = "package"
    TORCH = "torch"
    STDLIB = "stdlib"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Frame:
    name: str | None
    file: str | None
    line: int | None
    origin: str
    source: str | None = None


@dataclass(frozen=True, slots=True)
class Stack:
    frames: tuple[int, ...] = ()  # Innermost first.
    ops: tuple[str, ...] | None = None  # Outermost first; None if not known.
    cut: bool = False


NO_STACK = 0


@dataclass
class Process:
    """One program in one process: a PID that execs, or is used again, gets another."""

    pid: int
    parent_pid: int
    command: str
    python: str | None
    attached_ns: int
    # From when it could have allocated unseen, if it did not already have torch when recording began.
    gap_start_ns: int | None = None
    ops_attached_ns: int | None = None
    first_allocation_ns: int | None = None
    last_allocation_ns: int | None = None
    end_ns: int | None = None
    ending: str | None = None  # "exit", "signal", "oom_kill", "exec" or "unknown".
    status: int | None = None  # The exit status or the signal's number.


@dataclass
class Recording:
    start_ns: int = 0
    wall_time: float = 0.0
    host: str = ""
    kernel: str = ""
    root_pid: int = 0
    launched: bool = False
    ops: bool = False
    stopped_by: str | None = None  # None while it runs, and if the recorder was killed.
    losses: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass
class Definitions:
    recording: Recording = field(default_factory=Recording)
    frames: list[Frame] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=lambda: [Stack()])
    processes: dict[int, Process] = field(default_factory=dict)
    threads: dict[tuple[int, int], str] = field(default_factory=dict)  # By process and thread ID.
