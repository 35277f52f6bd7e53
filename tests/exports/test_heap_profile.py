from consumers import pprof, pprof_top

from tracer.analysis.attribution.sites import Sites
from tracer.model.definitions import Definitions, Frame, Origin, Stack
from tracer.model.devices import CPU, cuda
from tracer.reports.exports.pprof import heap_profile


def test_pprof_reads_a_heap_profile_that_was_made_with_no_trace_file(tmp_path):
    frames = [Frame("step", "job.py", 7, Origin.USER), Frame("<module>", "job.py", 20, Origin.USER)]
    sites = Sites(Definitions(frames=frames, stacks=[Stack(), Stack((0, 1)), Stack((1,))]))
    path = tmp_path / "heap.pb.gz"
    sums = {(0, CPU): (1, 5, 0, 0), (1, cuda(1)): (10, 5 << 30, 2, 200), (2, CPU): (3, 30, 1, 10)}
    path.write_bytes(heap_profile(sites, sums, 4096, 10**9))

    assert pprof_top(path, "inuse_space") == (210, {"step": (200, 200), "<module>": (10, 210)})
    assert pprof_top(path, "alloc_space")[0] == (5 << 30) + 35
    assert pprof_top(path, "inuse_objects", "-lines")[1]["step job.py:7"] == (2, 2)
    assert pprof_top(path, "alloc_objects")[1]["[no frames]"] == (1, 1)
    assert pprof_top(path, "inuse_space", "-tagfocus=device=cuda:1")[1]["step"] == (200, 200)
    assert "PeriodType: space bytes\nPeriod: 4096" in pprof(path, "-raw")
