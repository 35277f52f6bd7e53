"""What `explain` makes of saved traces."""

import dataclasses
import json
import random
import re

import pytest
from corpus import explaining
from harness import TESTS
from jobs import Block, Job, rows
from made_up import command, report

from tracer.analysis.leaks.answer import Findings
from tracer.analysis.leaks.find import find_leaks
from tracer.analysis.leaks.judge import Answer, Trend
from tracer.analysis.replay.view import Selection, View
from tracer.cli.commands.explain import print_answer
from tracer.model.codes import Domain, Gauge
from tracer.model.definitions import Frame, Origin
from tracer.model.schema import LAYOUTS
from tracer.model.tables import join
from tracer.reports.findings.assessment import Assessment
from tracer.reports.findings.growth import growth_without_lines, leaks_at_lines
from tracer.store.sets.opening import open_traces

CORPUS = TESTS / "corpus/traces"
# `explain` recorded this of predictions_kept_as_arrays, and followed the heap in its second half.
LATE_HEAP = TESTS / "released/traces/explain-heap.data"
MIB = 1 << 20
LEAKED = [Block(1 + 10 * step, None, MIB, 1) for step in range(99)]
IN_FLIGHT = [Block(2 + 10 * step, 8 + 10 * step if step < 98 else None, 20 * MIB, 2) for step in range(99)]


def first_finding(job, tmp_path):
    return report("explain", job.write(tmp_path / "job.data"))["findings"][0]


@pytest.mark.parametrize(
    "name",
    [
        *("contended/plain_training", "contended/full_lru", "contended/hook_registered_in_each_step"),
        *("budget/tracebacks_kept", "heap/digests_of_all_that_was_seen", "heap/replay_buffer_of_arrays"),
        *("time/decoding_in_a_worker", "time/decoding_in_a_worker_healthy", "time/every_length_is_compiled"),
    ],
)
def test_a_saved_trace_has_the_right_first_finding_on_one_screen(name):
    trace = CORPUS / f"{name}.data"
    findings = report("explain", trace)["findings"]
    if "time/" not in name and findings:
        # The programs' lines may have moved since they were recorded.
        culprits = json.loads(trace.with_suffix(".json").read_text())["culprits"]
        assert {each["line"] for each in (findings[0], *findings[0]["callers"])} & set(culprits)
    elif findings:
        assert explaining.fault_in(trace.stem, findings) is None
    assert bool(findings) == explaining.labels()[trace.stem]
    assert len(command("explain", "-i", trace, env={"COLUMNS": "120"}).splitlines()) <= 24


def test_a_job_is_called_healthy_only_if_every_check_was_made():
    answer = report("explain", CORPUS / "contended/plain_training.data")
    assert answer["answer"] == "no_findings" and answer["summary"].startswith("No findings")
    assert [each["outcome"] for each in answer["checks"]] == ["clear", "clear", "not_checked", "not_checked"]


def test_the_outline_does_not_call_the_heap_tensors():
    assert "Tensors on cpu peak" in command("explain", "-i", CORPUS / "contended/plain_training.data")
    assert "Tensors and heap on cpu peak" in command("explain", "-i", CORPUS / "heap/replay_buffer_of_arrays.data")


def test_a_heap_that_rises_unevenly_is_undecided(tmp_path):
    job = Job(IN_FLIGHT[:98], length=1000, chunk=100)
    chance, times = random.Random(1), range(10, 1000, 40)
    sizes = [300 * MIB + at * MIB // 100 + chance.randrange(12 * MIB) for at in times]
    job.tables = {
        "gauges": rows("gauges", read_ns=list(map(job.at, times)), value=sizes, gauge=Gauge.ANONYMOUS, process=1)
    }
    trace = job.write(tmp_path / "job.data")
    assert report("leaks", trace)["answer"] == "no_leak"
    assert report("explain", trace)["summary"].startswith("Undecided: the heap in use grew by")


def test_a_heap_that_grew_only_during_start_up_is_no_leak(tmp_path):
    job = Job([Block(2 + 100 * step, 80 + 100 * step, MIB, 2) for step in range(200)], length=20_000, chunk=1000)
    times, steps = range(100, 20_000, 400), range(17_000, 20_000, 100)
    sizes = [300 * MIB + min(at, steps[0]) * MIB // 100 for at in times]
    job.tables = {
        "gauges": rows("gauges", read_ns=list(map(job.at, times)), value=sizes, gauge=Gauge.ANONYMOUS, process=1),
        "backward_passes": rows("backward_passes", time_ns=list(map(job.at, steps)), process=1, tid=100),
    }
    job.definitions.recording.wall = True
    assert first_finding(job, tmp_path)["summary"].startswith("the heap in use grows")
    job.definitions.processes[1].gap_start_ns = job.start_ns
    assert report("explain", job.write(tmp_path / "launched.data"))["findings"] == []


def test_a_job_that_grew_without_leaking_is_told_where_the_memory_went(tmp_path):
    job = Job([Block(2 + 100 * step, 80 + 100 * step, MIB, 2) for step in range(200)], length=20_000, chunk=1000)
    times, steps = range(100, 20_000, 400), range(17_000, 20_000, 100)

    def leak_check(free_at):
        readings = (
            rows("gauges", read_ns=[job.at(at)], value=base + free_at(at), gauge=gauge, process=1)
            for at in times
            for gauge, base in ((Gauge.ANONYMOUS, 300 * MIB), (Gauge.HEAP_FREE, 0))
        )
        job.tables = {
            "gauges": join(list(readings), LAYOUTS["gauges"]),
            "backward_passes": rows("backward_passes", time_ns=list(map(job.at, steps)), process=1, tid=100),
        }
        check = report("explain", job.write(tmp_path / "job.data"))["checks"][0]
        assert check["outcome"] == "clear"
        return check["evidence"]

    grown = re.search(r"did grow, by ([\d.]+) MiB of freed heap", leak_check(lambda at: at * MIB // 100))
    assert float(grown[1]) == pytest.approx(200, rel=0.05)
    assert "did grow" not in leak_check(lambda at: at * MIB // 10_000)
    job.definitions.recording.wall, job.definitions.processes[1].gap_start_ns = True, job.start_ns
    assert "did grow" not in leak_check(lambda at: min(at, steps[0]) * MIB // 100), "that was its start-up"


def test_steps_that_a_probe_counted_replace_the_estimate(tmp_path):
    job = Job(IN_FLIGHT[:98], length=1000, chunk=100)
    assert "over about 98 rounds" in report("leaks", job.write(tmp_path / "plain.data"))["evidence"]
    times = list(map(job.at, range(10, 990, 20)))
    job.tables = {"backward_passes": rows("backward_passes", time_ns=times, process=1, tid=100)}
    job.definitions.recording.wall = True
    assert "over about 49 rounds" in report("leaks", job.write(tmp_path / "wall.data"))["evidence"]


def test_what_comes_while_the_recording_stops_does_not_undo_its_answer(tmp_path, capsys):
    job = Job([*IN_FLIGHT[:98], Block(900, None, 64 * MIB, 1)], length=1000, chunk=100)
    trace = job.write(tmp_path / "job.data")
    assert report("explain", trace)["answer"] == "undecided"
    print_answer([trace], None, True, decided_ns=job.at(880))
    assert json.loads(capsys.readouterr().out)["answer"] == "no_findings"


def test_an_answer_on_a_small_part_of_the_trace_does_not_overrule_the_whole(tmp_path, capsys):
    job = Job([*IN_FLIGHT[:98], Block(900, None, 64 * MIB, 1)], length=1000, chunk=100)
    print_answer([job.write(tmp_path / "job.data")], None, True, decided_ns=job.at(400))
    assert json.loads(capsys.readouterr().out)["answer"] == "undecided"


def test_objects_that_pile_up_are_a_finding_where_no_line_leaks():
    with open_traces(str(TESTS / "data/version-1-tensors.data")) as trace:
        # The filter leaves out the trace's leak of blocks, and keeps the objects, whose device is unknown.
        view = View(trace, Selection(devices=("cuda",)))
        ((_, finding),) = Assessment(view).findings
        assert finding.summary.endswith("tensor objects piled up") and view.sites.frame(finding.stack).line == 13


def killed(blocks):
    job = Job(blocks, length=1000, chunk=100)
    job.definitions.frames[0] = Frame("[before the recording]", None, None, Origin.CENSUS)
    process = job.definitions.processes[1]
    process.end_ns, process.ending, process.status = job.at(999), "oom_kill", 9
    return job


def test_a_kill_is_blamed_on_the_leak_and_not_on_what_was_in_flight(tmp_path):
    finding = first_finding(killed([*LEAKED, *IN_FLIGHT, Block(None, None, 900 * MIB)]), tmp_path)
    assert (finding["cause"], finding["line"]) == ("out_of_memory", 2) and "OOM killer" in finding["summary"]
    assert "This line leaks" in finding["advice"] and "900.0 MiB is from before" in finding["evidence"][0]


def test_a_kill_with_no_leak_has_the_line_that_held_most(tmp_path):
    finding = first_finding(killed(IN_FLIGHT), tmp_path)
    assert (finding["cause"], finding["line"]) == ("out_of_memory", 3)
    assert "leak" not in finding["advice"].partition("`")[0]  # A command that follows may be `leaks`.


def test_a_request_that_dwarfs_a_leak_is_itself_at_fault(tmp_path):
    job = Job(LEAKED, length=1000, chunk=100)
    job.tables = {"out_of_memory": rows("out_of_memory", time_ns=[job.at(1000)], bytes=1 << 40, stack=4, process=1)}
    finding = first_finding(job, tmp_path)
    assert (finding["cause"], finding["line"]) == ("out_of_memory", 4) and "broadcast" in finding["advice"]


def test_growth_that_is_certain_is_a_finding_though_its_line_is_in_doubt():
    with open_traces(str(CORPUS / "heap/digests_of_all_that_was_seen.data")) as trace:
        leaks = find_leaks(view := View(trace))
        leaks.verdict.answers["heap_in_use"] = Answer.LEAK
        assert growth_without_lines(view, leaks) == []
        doubted = [dataclasses.replace(each, trend=Trend.UNEVEN) for each in leaks.findings.leaks]
        leaks.findings = Findings(doubted, [leaks.findings.work], MIB)
        (finding, *_) = growth_without_lines(view, leaks)
    assert finding.summary.startswith("the heap in use grows") and "A lead: " in finding.evidence[1]


def test_a_heap_that_was_followed_late_is_judged_from_then_on():
    with open_traces(str(LATE_HEAP)) as trace:
        since_ns = View(trace).late_heap_ns
    whole, later = report("leaks", LATE_HEAP), report("leaks", LATE_HEAP, "--since", f"@{since_ns}")
    assert [(each["domain"], each["name"]) for each in whole["sites"]] == [("numpy", "evaluate")]
    assert (whole["sites"], whole["growth"]) == (later["sites"], later["growth"])
    assert whole["start_ns"] < later["start_ns"]
    assert whole["evidence"] == later["evidence"]


def test_a_heap_that_was_followed_late_is_said_to_be_and_has_only_the_steps_since(open_page, tmp_path):
    with open_traces(str(LATE_HEAP)) as trace:
        steps = report("explain", LATE_HEAP)["time"]["steps"]
        share = 1 - (View(trace).late_heap_ns - trace.start_ns) / (trace.end_ns - trace.start_ns)
    printed = command("explain", "-i", LATE_HEAP, "--html", tmp_path / "page.html")
    assert int(re.search(r"over about (\d+) steps", printed)[1]) == pytest.approx(share * steps, rel=0.1)
    for words in (printed, open_page(tmp_path / "page.html").inner_text("#notes")):
        assert "the heap was followed only from 10.5 s on" in words


def test_a_finding_has_the_holder_of_any_kind_of_memory_that_its_line_keeps():
    with open_traces(str(LATE_HEAP)) as trace:
        leaks = find_leaks(view := View(trace))
        (held,) = leaks.findings.leaks
        unheld = dataclasses.replace(held, domain=Domain.MALLOC, holdings=[])
        leaks.findings = Findings([unheld, held], [leaks.findings.work], MIB)
        (finding,) = leaks_at_lines(view, leaks)
    assert finding.holder.endswith("().predictions")
    assert finding.advice.startswith("Stop adding to")
