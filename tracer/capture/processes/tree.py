"""Follows processes and their descendants through forks, imports of torch, execs and exits."""

import itertools
import os
import struct
import time
from dataclasses import dataclass

import numpy as np

from probes import layouts
from probes.layouts import Detail
from symbolizer.elf import BadElf
from tracer.capture.bpf.programs import Programs
from tracer.capture.collector import Collector
from tracer.capture.options import Options
from tracer.capture.processes.attachment import FEW_SITES, Attachment
from tracer.capture.sources.gauges import Subject
from tracer.log import survived
from tracer.model.definitions import Process
from tracer.model.errors import Failure
from tracer.target.image import Image, Inspector
from tracer.target.process.live import LiveProcess
from tracer.target.process.roles import rank_of, role_of

_RESCAN_NS = 2_000_000_000


@dataclass
class _Member:
    process: LiveProcess
    parent_pid: int
    # The last moment at which it cannot have allocated unseen; None if it was there before us.
    clean_ns: int | None
    borrows_memory: bool = False
    refused: bool = False
    was_loading: bool = False
    size_when_checked: str = ""
    attachment: Attachment | None = None
    record: Process | None = None
    awaits_ops: bool = False


class Tree:
    def __init__(self, programs: Programs, collector: Collector, options: Options) -> None:
        self._programs = programs
        self._collector = collector
        self._options = options
        self._inspector = Inspector()
        self._numbers = itertools.count(1)
        self._members: dict[int, _Member] = {}
        self._root: _Member | None = None
        self.root_ended = False
        self._rescan_ns = 0

    def follow(self, process: LiveProcess, is_root: bool) -> None:
        """A root that cannot be probed is an error, and its end is the end of the recording."""
        member = self._add(process, int((process.status("PPid") or ["0"])[0]), None)
        self._root = member if is_root else self._root
        self._rescan([member], first=True)

    def __contains__(self, pid: object) -> bool:
        return pid in self._members

    @property
    def processes(self) -> list[LiveProcess]:
        return [member.process for member in self._members.values()]

    @property
    def subjects(self) -> list[Subject]:
        traced = [(member.attachment, member.record) for member in self._members.values()]
        return [
            Subject(attachment.number, record.pid, record.forked)
            for attachment, record in traced
            if attachment and record
        ]

    @property
    def attached(self) -> int:
        return sum(member.record is not None for member in self._members.values())

    @property
    def has_torch(self) -> bool:
        return any(member.attachment for member in self._members.values())

    @property
    def awaits_ops(self) -> bool:
        return any(member.awaits_ops for member in self._members.values())

    @property
    def is_waiting(self) -> bool:
        return self.awaits_ops or any(not member.attachment for member in self._members.values())

    def _add(self, process: LiveProcess, parent_pid: int, clean_ns: int | None) -> _Member:
        member = self._members[process.pid] = _Member(process, parent_pid, clean_ns)
        self._tell_kernel(member)
        return member

    def _tell_kernel(self, member: _Member) -> None:
        number = member.attachment.number if member.attachment else 0
        self._programs.followed.set(struct.pack("I", member.process.pid), struct.pack("I", number))

    def _rescan(self, work: list[_Member], first: bool = False) -> None:
        """Finds the children from before we came, and makes up for any notice that was lost."""
        while work and self._options.follow:
            member = work.pop()
            for pid in member.process.children():
                if pid not in self._members:
                    with survived("follow a child", OSError):
                        child = LiveProcess(pid)
                        if child.alive:
                            work.append(self._add(child, member.process.pid, None if first else self._rescan_ns))
                        else:
                            child.close()
        self._rescan_ns = time.monotonic_ns()

    def update(self) -> None:
        rescan_due = time.monotonic_ns() > self._rescan_ns + _RESCAN_NS
        # Looked at before the notices, so that an exit that has one is not taken for one that was lost.
        dead = [m for m in self._members.values() if (rescan_due or m is self._root) and not m.process.alive]
        for notice in self._collector.take_lifecycle():
            self._handle(*np.frombuffer(notice, layouts.LIFECYCLE, 1)[0].item())
        for member in dead:
            if self._members.get(member.process.pid) is member:
                self._remove(member, time.monotonic_ns(), "unknown", None)
        if rescan_due:
            self._rescan(list(self._members.values()))
        for member in list(self._members.values()):
            if not (member.attachment or member.borrows_memory or member.refused):
                self._inspect(member)
            if member.awaits_ops:
                self._link_ops(member)
        for number in self._collector.budget.resume() if self._collector.budget else ():
            self._collector.check_older_blocks(number)

    def _handle(self, kind: int, pid: int, time_ns: int, value: int, oom_killed: int) -> None:
        member = self._members.get(pid)
        if kind == Detail.WINDOW_END:
            if self._collector.budget and value in self._collector.budget.governors:
                self._collector.budget.governors[value].pause()
        elif kind in (Detail.FORK, Detail.VFORK) and not self._options.follow:
            self._leave_alone(value, borrows_memory=kind == Detail.VFORK)
        elif kind in (Detail.FORK, Detail.VFORK):
            self._forked(member, pid, value, time_ns, borrows_memory=kind == Detail.VFORK)
        elif member and kind == Detail.EXEC:
            self._detach(member, time_ns, "exec", None)
            member.clean_ns, member.size_when_checked = time_ns, ""
            member.borrows_memory = member.refused = member.was_loading = False
            self._tell_kernel(member)
        elif member and os.WIFSIGNALED(value):
            self._remove(member, time_ns, "oom_kill" if oom_killed else "signal", os.WTERMSIG(value))
        elif member:
            self._remove(member, time_ns, "exit", os.WEXITSTATUS(value))

    def _leave_alone(self, pid: int, borrows_memory: bool) -> None:
        self._programs.followed.delete(struct.pack("I", pid))
        for member in () if borrows_memory else self._members.values():
            with survived("clean a child of breakpoints", OSError):
                if member.attachment:
                    member.attachment.clean_child(pid)

    def _forked(self, parent: _Member | None, parent_pid: int, pid: int, time_ns: int, borrows_memory: bool) -> None:
        known = self._members.get(pid)
        if known and known.process.alive and known.attachment:
            return
        if known:
            # A rescan found it ahead of this notice, or the PID's last holder left without one.
            self._remove(known, time_ns, "unknown", None)
        image = parent.attachment.image if parent and parent.attachment and not borrows_memory else None
        try:
            child = self._add(LiveProcess(pid), parent_pid, time_ns)
        except OSError:
            if image:
                self._collector.losses.count("processes")
            return
        child.borrows_memory = borrows_memory
        if image:
            self._attach(child, image)

    def _inspect(self, member: _Member) -> None:
        now = time.monotonic_ns()
        # Loading a library changes the size, and reading it costs the process less than reading its maps.
        size = member.process.text("statm").partition(" ")[0]
        image = None
        if size != member.size_when_checked or now > self._rescan_ns + _RESCAN_NS * 0.9:
            member.size_when_checked = size
            try:
                with survived("open a process's memory", OSError):
                    member.process.reopen_memory()
                image = self._inspector.image(member.process)
            except Failure as failure:
                self._refuse(member, failure)
        if image and not image.has_libtorch and member.clean_ns is not None and not member.was_loading:
            # The loader may be between the two libraries. By the next look it is not.
            member.was_loading, member.size_when_checked = True, ""
        elif image:
            self._attach(member, image)
        else:
            member.clean_ns = now

    def _refuse(self, member: _Member, failure: Failure) -> None:
        if member is self._root and not self._collector.definitions.processes:
            raise failure
        member.refused = True
        self._collector.warn(failure.cause)

    def _attach(self, member: _Member, image: Image) -> None:
        number, pid = next(self._numbers), member.process.pid
        member.attachment = Attachment(self._programs, self._collector.chains, self._options, number, pid, image)
        member.awaits_ops = self._options.ops
        member.process.hold_root()
        for warning in image.warnings:
            self._collector.warn(warning)
        try:
            member.attachment.link_allocator()
        except OSError as error:
            return self._failed(member, error)
        # One that was running anyway can wait for its op probes. A new one is in a gap.
        if not self._options.ops or member.clean_ns is not None:
            self._enable(member)

    def _link_ops(self, member: _Member) -> None:
        assert member.attachment
        found = (
            self._inspector.op_files(member.process, not self._programs.has_multi_links)
            if member.process.alive
            else None
        )
        if found is None:
            return
        member.awaits_ops = False
        for warning in found[1] + [FEW_SITES] * (not self._programs.has_multi_links):
            self._collector.warn(warning)
        try:
            member.attachment.link_ops(found[0])
            if self._options.tensors:
                member.attachment.link_tensors(self._inspector.tensor_probes(member.process, member.attachment.image))
        except BadElf as error:
            self._collector.warn(f"tensors are not followed in {member.attachment.image.c10.elf.path}: {error}")
        except OSError as error:
            return self._failed(member, error)
        self._enable(member)

    def _failed(self, member: _Member, error: OSError) -> None:
        if member.record is None:
            self._collector.losses.count("processes")
        self._detach(member, time.monotonic_ns(), "unknown", None)
        member.refused = True
        if member.process.alive and not isinstance(error, ProcessLookupError):
            cause = f"the kernel refused the probes for process {member.process.pid}: {error.strerror}"
            remedy = f"Run `tensorsnoop doctor -p {member.process.pid}`."
            if isinstance(error, PermissionError) and not self._programs.has_multi_links:
                remedy = "Perf-event uprobes need CAP_SYS_ADMIN too: add it, or run as root."
            self._refuse(member, Failure(cause, remedy))

    def _enable(self, member: _Member) -> None:
        attachment = member.attachment
        assert attachment
        self._tell_kernel(member)
        now = time.monotonic_ns()
        if self._collector.budget:
            self._collector.budget.govern(attachment, lambda: self._collector.details.forget_codes(attachment.number))
        attachment.enable()
        if member.record is None:
            python = attachment.image.python.version if attachment.image.python else None
            process = member.process
            member.record = Process(process.pid, member.parent_pid, process.command, python, now, member.clean_ns)
            parent = self._members.get(member.parent_pid)
            origin = parent.attachment if parent else None
            member.record.rank = rank_of(process)
            member.record.role = role_of(
                process, member.record.rank, parent.record.role if parent and parent.record else None
            )
            # Only a fork leaves libraries at the same addresses.
            member.record.forked = origin is not None and origin.image.c10_span == attachment.image.c10_span
            self._collector.begin_process(attachment.number, member.record, process, attachment.image)
            if member.clean_ns is None and self._options.census and self._options.memory:
                forked_from = origin.number if origin and member.record.forked else None
                self._collector.census.begin(attachment.number, process.pid, forked_from)
        if attachment.has_ops:
            member.record.ops_attached_ns = now

    def _detach(self, member: _Member, time_ns: int, ending: str, status: int | None) -> None:
        attachment, record = member.attachment, member.record
        member.attachment, member.record, member.awaits_ops = None, None, False
        if attachment:
            attachment.disable()
            attachment.unlink()
        if attachment and record:
            # Probes that went live after the notice was sent were not silenced by the kernel.
            end_ns = time_ns if time_ns > record.attached_ns else time.monotonic_ns()
            self._collector.end_process(attachment.number, end_ns, ending, status)

    def _remove(self, member: _Member, time_ns: int, ending: str, status: int | None) -> None:
        self._detach(member, time_ns, ending, status)
        self._programs.followed.delete(struct.pack("I", member.process.pid))
        del self._members[member.process.pid]
        member.process.close()
        self.root_ended |= member is self._root

    def renew_stale_stacks(self) -> None:
        """Without a probe in the loader, only looking tells that one library has replaced another."""
        for member in self._members.values():
            attachment = member.attachment if member.record else None
            if attachment and (
                attachment.number in self._collector.stale
                or (not attachment.hears_loader and self._collector.details.has_replaced_code(attachment.number))
            ):
                attachment.enable()
        self._collector.stale.clear()

    def silence(self) -> None:
        for member in self._members.values():
            if member.attachment:
                member.attachment.disable()

    def close(self) -> None:
        for member in self._members.values():
            if member.attachment:
                member.attachment.unlink()
            member.process.close()
        self._inspector.close()
