"""Writes one web page that needs nothing else. The trace reaches it only as JSON, which its scripts insert as text."""

import base64
import hashlib
import json
import string
from collections.abc import Iterator
from importlib import resources

from tracer.analysis.leaks.find import find_leaks
from tracer.analysis.memory.history import SLICES, gpu_history, resident_history
from tracer.analysis.memory.stack_sums import Measure, StackSums
from tracer.analysis.replay.view import View
from tracer.analysis.time.ops import OpTimes
from tracer.analysis.time.steps import find_loops
from tracer.model.devices import device_name
from tracer.reports.exports import page
from tracer.reports.exports.page.charts import Charts
from tracer.reports.exports.page.findings import findings_json, growing, ops_json
from tracer.reports.findings.assessment import Assessment
from tracer.reports.parts.shared import Json

_SCRIPTS = ("vendor/uPlot.iife.min.js", "common.js", "timeline.js", "flame.js", "tables.js", "main.js")
_STYLES = ("vendor/uPlot.min.css", "page.css")
_MOST_STEP_MARKS = 60


def _read(*names: str) -> str:
    return "\n".join(resources.files(page).joinpath(name).read_text("utf-8") for name in names)


def _steps(view: View) -> Json | None:
    """Returns the steps of the busiest loop. Every `stride`th step is marked."""
    if not (loops := find_loops(view)):
        return None
    steps = loops[0].steps
    starts, stride = (steps["start_ns"] - view.trace.start_ns) / 1e9, -(-len(steps) // _MOST_STEP_MARKS)
    return {"count": len(steps), "stride": stride, "starts": starts[::stride].tolist()}


def _data(view: View) -> Json:
    leaks = find_leaks(view) if view.definitions.recording.memory else None
    allocated, op_times = StackSums(view, Measure.ALLOCATED), OpTimes(view)
    charts = Charts(view, growing(leaks), allocated, op_times)
    return {
        "slices": SLICES,
        # From the start of the trace, as --since and --until count.
        "start": (view.start_ns - view.trace.start_ns) / 1e9,
        "seconds": (view.end_ns - view.start_ns + 1) / 1e9,
        "estimate": view.is_estimate,
        "has_heap": view.has_heap,
        "rss": resident_history(view),
        "gpus": {device_name(device): lines for device, lines in gpu_history(leaks.gpus).items()} if leaks else {},
        "steps": _steps(view),
        "devices_left_out": charts.devices_left_out,
        **charts.json(),
        **findings_json(view, leaks),
        "ops": ops_json(view, allocated, op_times),
    }


def html(assessment: Assessment) -> Iterator[bytes]:
    view = assessment.view
    script = f"/*! uPlot\n{_read('vendor/uPlot.LICENSE')}*/\n{_read(*_SCRIPTS)}"
    filled = string.Template(_read("page.html")).substitute(
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=_read(*_STYLES),
        data=json.dumps(_data(view), separators=(",", ":")).replace("<", "\\u003c"),
    )
    yield filled.encode()
