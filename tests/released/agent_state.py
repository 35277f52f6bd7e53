"""Makes up a state of the agent in which every metric has a series. No single live job gives them all."""

from types import SimpleNamespace

from tracer.agent.metrics import Published
from tracer.agent.steps import Stepping
from tracer.analysis.attribution.sites import Sites
from tracer.analysis.leaks.judge import Answer
from tracer.analysis.live import Job, Level, Snapshot, StackKey
from tracer.analysis.time.activities import Activity
from tracer.model.codes import Domain, Gauge
from tracer.model.definitions import Definitions, Frame, Origin, Stack
from tracer.model.devices import CPU, cuda


def with_every_metric():
    job, gpu = Job(100, "main", 0), cuda(0)
    stacks = [Stack(), Stack((0,)), Stack((0,), domain=Domain.MALLOC)]
    snapshot = Snapshot(0, Sites(Definitions(frames=[Frame("step", "job.py", 1, Origin.USER)], stacks=stacks)))
    snapshot.levels = {StackKey(job, 1, gpu): Level(live_bytes=1), StackKey(job, 2, CPU): Level(live_bytes=1)}
    snapshot.findings[job] = SimpleNamespace(answer=Answer.NO_LEAK)
    for values in (snapshot.resident, snapshot.pinned, snapshot.overhead, snapshot.coverage):
        values[job] = 1
    snapshot.gpu_gauges[job, gpu].update(Gauge)
    snapshot.retries[job, gpu] = 1
    return Published(snapshot, steps={job: Stepping(1.0, dict.fromkeys(Activity, 0.1), False)})
