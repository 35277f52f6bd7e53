"""`top` shows what a live process holds, as rows that the screen and the plain snapshots share."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tracer.analysis.leaks.answer import Findings
from tracer.analysis.leaks.judge import Answer
from tracer.analysis.live import Level, Snapshot, StackKey
from tracer.model.codes import Gauge
from tracer.model.definitions import Definitions
from tracer.model.devices import device_name
from tracer.model.losses import lost_events
from tracer.reports.parts import text
from tracer.reports.parts.answer import findings_evidence, headline
from tracer.reports.parts.shared import Json, frame_json, site_text

ORDERS = {"live": "live_bytes", "growth": "growth", "rate": "allocation_rate"}
TITLES = ("Live", "Growth/s", "Alloc/s", "Blocks")


@dataclass
class Row:
    name: str
    device: int = 0
    level: Level = field(default_factory=Level)
    stacks: Counter[int] = field(default_factory=Counter)  # Weights, mostly by live bytes. The heaviest is shown.

    @property
    def stack(self) -> int:
        return self.stacks.most_common(1)[0][0]

    def numbers(self) -> list[str]:
        level = self.level
        growth = f"+{text.size(level.growth)}" if level.growth else "-"
        return [text.size(level.live_bytes), growth, text.size(level.allocation_rate), f"{level.live_blocks:,}"]


def _urgency(findings: Findings) -> tuple[bool, bool, int]:
    is_in_doubt = bool(findings.doubts or findings.unseen_allocator or findings.host_doubt)
    return bool(findings.leaks), is_in_doubt, findings.work.allocations


class TopReport:
    def __init__(self, snapshot: Snapshot, definitions: Definitions, awaits_census: bool = False) -> None:
        self.snapshot = snapshot
        self._definitions, self._awaits_census = definitions, awaits_census
        self._lost = lost_events(definitions.recording.losses)
        self._processes = len(definitions.processes)
        self.resident = snapshot.resident.total()
        self.live: Counter[str] = Counter()
        self.heap: Counter[str] = Counter()  # By domain.
        for place, level in snapshot.levels.items():
            if domain := self._heap_domain(place.stack):
                self.heap[domain] += level.live_bytes
            else:
                self.live[device_name(self._device(place))] += level.live_bytes

    def _heap_domain(self, stack: int) -> str | None:
        return domain.name.lower() if (domain := self.snapshot.sites.heap_domain(stack)) else None

    def _device(self, place: StackKey) -> int:
        return self.snapshot.common_devices.get((place.job, place.device), place.device)

    def heading(self) -> str:
        recording = self._definitions.recording
        parts = [f"process {recording.root_pid}" + (f" and {self._processes - 1} more" if self._processes > 1 else "")]
        parts += [text.duration(max(0, self.snapshot.time_ns - recording.start_ns))]
        if recording.sample_bytes or min(self.snapshot.coverage.values(), default=1) < 1:
            parts.append("estimates")
        if self._awaits_census:
            parts.append("older tensors not all counted yet")
        return ", ".join([*parts, text.counted(self._lost, "lost event")])

    def verdict(self) -> tuple[Answer, str]:
        """Returns the answer and its evidence: for a job that leaks or may, and otherwise for the busiest."""
        findings = self.snapshot.findings.values() or [Findings([], [], 0)]
        worst = max(findings, key=_urgency)
        return worst.answer, findings_evidence(worst, self.snapshot.sites)

    def totals(self) -> str:
        reserved: Counter[str] = Counter()
        for place, gauges in self.snapshot.gpu_gauges.items():
            reserved[device_name(self.snapshot.common_devices.get(place, place[1]))] += gauges[Gauge.RESERVED]
        parts = (
            f"{text.size(size)} on {name}" + (f" ({text.size(reserved[name])} reserved)" if reserved[name] else "")
            for name, size in self.live.most_common()
        )
        heap = ", ".join(f"{domain} {text.size(size)}" for domain, size in (+self.heap).most_common())
        return (", ".join(parts) or "0 B") + (f"; {heap}" if heap else "")

    def _op(self, stack: int) -> str:
        return text.clean((self._definitions.stacks[stack].ops or ("[no op]",))[0])

    def _row_name(self, place: StackKey, by: str) -> str:
        name = site_text(self.snapshot.sites, place.stack) if by == "site" else self._op(place.stack)
        if len(self.live) > 1:
            name += f" on {device_name(self._device(place))}"
        if domain := self._heap_domain(place.stack):
            name += f" [{domain}]"
        return text.clean(name)

    def rows(self, by: str, order: str, containing: str = "") -> list[Row]:
        """Returns a row for each site or op whose name has the text `containing`, largest first."""
        found: dict[str, Row] = {}
        for place, level in self.snapshot.levels.items():
            name = self._row_name(place, by)
            if containing.lower() in name.lower():
                if name not in found:
                    found[name] = Row(name)
                row = found[name]
                row.device = self._device(place)
                row.level.add(level)
                row.stacks[place.stack] += level.live_bytes * 1000 + level.allocated_bytes // 1000
        return sorted(found.values(), key=lambda row: (-getattr(row.level, ORDERS[order]), -row.level.allocated_bytes))

    def stack_lines(self, row: Row) -> Iterator[str]:
        if ops := text.chain(self._definitions.stacks[row.stack]):
            yield from (f"in {ops}", "")
        for frame in self.snapshot.sites.frames(row.stack):
            yield text.place(frame)
            if frame.source:
                yield f"    {frame.source}"

    def _row_json(self, row: Row, by: str) -> Json:
        identity = frame_json(self.snapshot.sites.frame(row.stack)) if by == "site" else {"name": self._op(row.stack)}
        return identity | {
            "device": device_name(row.device),
            "heap_domain": self._heap_domain(row.stack),
            "live_bytes": row.level.live_bytes,
            "live_blocks": row.level.live_blocks,
            "bytes_per_second": round(row.level.growth),
            "allocated_bytes_per_second": round(row.level.allocation_rate),
        }

    def json(self, by: str, order: str) -> Json:
        answer, evidence = self.verdict()
        return {
            "time_ns": self.snapshot.time_ns,
            "live_bytes": self.live,
            "resident_bytes": self.resident,
            "heap_bytes": self.heap if self.snapshot.with_heap else None,
            "answer": answer,
            "evidence": evidence,
            "lost_events": self._lost,
            "rows": [self._row_json(row, by) for row in self.rows(by, order)],
        }

    def lines(self, by: str, order: str, limit: int) -> Iterator[str]:
        yield f"# {self.heading()}: tensors {self.totals()}; RSS {text.size(self.resident)}"
        yield f"# {text.clean(headline(*self.verdict()))}"
        rows = [[*row.numbers(), row.name] for row in self.rows(by, order)[:limit]]
        yield from (*text.table([*TITLES, by.title()], rows, len(TITLES)), "")
