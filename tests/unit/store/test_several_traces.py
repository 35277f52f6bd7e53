"""Reports over several files, against the reports of each alone."""

import itertools
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import MS, Block, Job, answer, frame, printed, rows

from tracer.analysis.replay.view import View
from tracer.failures import Failure
from tracer.model.codes import Gauge
from tracer.model.definitions import Holding, Signature
from tracer.model.schema import LAYOUTS, OPEN, SCHEMA, Role
from tracer.model.tables import join
from tracer.store import writer
from tracer.store.format import packets
from tracer.store.sets.opening import open_traces

SUMS = ("allocations", "allocated_bytes", "frees", "freed_bytes", "live", "live_bytes", "census_blocks", "census_bytes")
LEAKING = [Block(at, None, 1 << 20) for at in range(1, 1000, 4)]


@st.composite
def lifetimes(draw):
    chance = draw(st.randoms(use_true_random=True))
    found = []
    for _ in range(draw(st.integers(0, 40))):
        born = None if chance.random() < 0.15 else chance.randint(1, 100)
        died = chance.choice([None, (born or 0) + chance.randint(1, 8), (born or 0) + chance.randint(1, 70)])
        found.append(Block(born, died, chance.randint(1, 999), chance.randrange(4), chance.randint(1, 2)))
    return found


@st.composite
def fleets(draw):
    """Jobs on two hosts, side by side or apart, that number their stacks differently."""
    jobs = []
    for number in range(draw(st.integers(2, 3))):
        host, late = draw(st.sampled_from("ab")), draw(st.sampled_from([0, 20, 75, 400])) + number
        jobs.append(
            Job(
                draw(lifetimes()),
                draw(st.permutations(Job().sites)),
                chunk=draw(st.sampled_from([9, 25, 100])),
                start_ns={"a": 10**12, "b": 10**9}[host] + late * MS,
                host=host,
                late=late,
                pid=100 + 10 * number,
                census_chunk=draw(st.integers(0, 3)),
            )
        )
    return jobs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "CHECKPOINT_ROWS", 1200)
        yield tmp_path_factory.mktemp("several")


def everything(paths, name):
    with open_traces(paths) as trace:
        return join([chunk[name] for chunk in trace.chunks()], LAYOUTS[name]), trace.definitions


def bytes_by_line(report):
    return Counter({(row["line"], row["pid"], key): row[key] for row in report["rows"] for key in ("bytes", "count")})


def fates(events):
    return sorted((e["pid"], e["address"], e["bytes"], e["state"], e["ops"], e["origin"]) for e in events)


@settings(max_examples=12)
@given(fleets())
def test_recordings_add_up(folder, jobs):
    paths = [job.write(folder / f"{number}.data") for number, job in enumerate(jobs)]
    together, alone = answer("stat", paths), [answer("stat", [path]) for path in paths]
    assert {name: together[name] for name in SUMS} == {name: sum(each[name] for each in alone) for name in SUMS}
    lines_alone = [bytes_by_line(answer("report", [path], "-s", "site,pid")) for path in paths]
    assert bytes_by_line(answer("report", paths, "-s", "site,pid")) == sum(lines_alone, Counter())
    events = answer("script", paths)
    assert fates(events) == fates(event for path in paths for event in answer("script", [path]))
    assert len({event["id"] for event in events}) == len(events)
    times = [event["alloc_ns"] for event in events if event["alloc_ns"]]
    assert times == sorted(times)


@settings(max_examples=12)
@given(fleets(), st.integers(0, 99), st.integers(0, 99))
def test_a_range_of_one_recording_is_the_same_among_others(folder, jobs, one, other):
    paths = [job.write(folder / f"{number}.data") for number, job in enumerate(jobs)]
    job, (since, until) = jobs[-1], sorted((one + 0.5, other + 0.6))
    late = job.late - min(each.late for each in jobs)
    own = ["--pid", f"{job.pid},{job.pid + 1}"]
    for command, keys in (("stat", SUMS), ("peak", ["bytes"]), ("report", ["rows"])):
        alone = answer(command, paths[-1:], "--since", f"{since}ms", "--until", f"{until}ms")
        among = answer(command, paths, *own, "--since", f"{since + late}ms", "--until", f"{until + late}ms")
        if command == "report":
            alone, among = ({"rows": sorted(each["rows"], key=lambda row: row["line"])} for each in (alone, among))
        assert [among[key] for key in keys] == [alone[key] for key in keys]


@settings(max_examples=12)
@given(lifetimes(), lifetimes(), st.sampled_from([7, 30]))
def test_the_peak_of_ranks_is_that_of_one_recording_of_both(folder, ours, theirs, chunk):
    theirs = [block._replace(process=block.process + 2) for block in theirs]
    whole = Job(ours + theirs).write(folder / "whole.data")
    paths = [Job(ours).write(folder / "0.data"), Job(theirs, chunk=chunk, host="b").write(folder / "1.data")]
    expected, found = answer("peak", [whole]), answer("peak", paths)
    assert (found["bytes"], found["time_ns"]) == (expected["bytes"], expected["time_ns"])
    assert {s["line"]: s["bytes"] for s in found["sites"]} == {s["line"]: s["bytes"] for s in expected["sites"]}


# Each pair is the first chunk of a rotated file, and its count of chunks.
FILES = st.lists(st.tuples(st.integers(0, 9), st.integers(1, 4)), max_size=4)


def rotated(job, folder, files):
    return [job.write(folder / f"{n}.data", first, min(10, first + count)) for n, (first, count) in enumerate(files)]


@settings(max_examples=8)
@given(lifetimes(), st.integers(0, 5), FILES, st.integers(0, 99))
def test_rotated_files_that_overlap_are_the_whole_recording(folder, blocks, census_chunk, extra, since):
    job = Job(blocks, census_chunk=census_chunk)
    whole, paths = job.write(folder / "whole.data"), rotated(job, folder, [*extra, (7, 3), (0, 3), (3, 5)])
    for command, filters in itertools.product(("stat", "script", "peak"), ([], ["--since", f"{since}ms"])):
        assert answer(command, paths, *filters) == answer(command, [whole], *filters)


@settings(max_examples=16)
@given(lifetimes(), st.integers(0, 5), FILES)
def test_a_block_keeps_its_identity_across_missing_files(folder, blocks, census_chunk, extra):
    job = Job(blocks, census_chunk=census_chunk)
    whole, paths = job.write(folder / "whole.data"), rotated(job, folder, [(0, 1), (9, 1), *extra])
    truth, events = {event["id"]: event for event in answer("script", [whole])}, answer("script", paths)
    seen = {event["id"] for path in paths for event in answer("script", [path])}
    seen |= {event["id"] for event in events if event["origin"] == "census"}
    assert sorted(event["id"] for event in events) == sorted(seen)
    covered = {at for first, count in [(0, 1), (9, 1), *extra] for at in range(first, first + count)}
    for event in events:
        real = truth[event["id"]]
        is_unseen = real["free_ns"] and (real["free_ns"] - job.start_ns - 1) // (10 * MS) not in covered
        if is_unseen:
            assert event in (real, real | {"state": "unknown", "free_ns": None})
        else:
            assert event == real
    totals, expected = answer("stat", paths), answer("stat", [whole])
    assert (totals["live"], totals["live_bytes"]) == (expected["live"], expected["live_bytes"])
    if totals["devices"]:
        assert totals["devices"][0]["peak_bytes"] <= expected["devices"][0]["peak_bytes"]
    assert any("in no file" in warning for warning in totals["warnings"]) == (not covered >= set(range(10)))


def test_another_file_makes_up_for_damage(tmp_path):
    job = Job(LEAKING, length=1000, chunk=100)
    whole, (early, late) = job.write(tmp_path / "whole"), rotated(job, tmp_path, [(0, 8), (2, 8)])
    with open(early, "r+b") as file:
        found = packets.scan(file.fileno(), packets.FILE_HEADER.size, OPEN)
        file.seek([packet for packet in found if packet.kind == packets.Kind.CHUNK][4].offset)
        file.write(b"??")
    totals = answer("stat", [early, late])
    assert totals["allocations"] == answer("stat", [whole])["allocations"]
    assert not totals["complete"]
    assert early in totals["warnings"][0]


def test_a_folder_a_pattern_and_a_file_named_twice_give_the_same_answer(tmp_path):
    job = Job(LEAKING, length=1000, chunk=100)
    paths = rotated(job, tmp_path, [(0, 5), (5, 5)])
    copy = shutil.copy(paths[0], tmp_path / "[copy]")
    expected = answer("leaks", [job.write(tmp_path / "whole")])
    assert expected["sites"][0]["kind"] == "never_freed"
    for names in ([tmp_path], [tmp_path / "*.data"], [*paths, *paths], [copy, tmp_path]):
        assert answer("leaks", names) == expected
    assert f"# {tmp_path} (2 files): 1.0 s" in printed("stat", "-i", tmp_path)


def test_a_bad_file_is_an_error_only_when_it_is_named(tmp_path):
    (tmp_path / "perf.data").write_bytes(b"PERFILE2" + bytes(99))
    with pytest.raises(Failure, match="not a tensorsnoop trace"):
        open_traces(tmp_path)
    good = Job().write(tmp_path / "good.data")
    assert "perf.data is not a tensorsnoop trace" in answer("stat", [tmp_path])["warnings"][0]
    before = len(list(Path("/proc/self/fd").iterdir()))
    for names, words in (
        ([good, tmp_path / "perf.data"], "not a tensorsnoop"),
        ([tmp_path / "*.x"], "no trace matches"),
    ):
        with pytest.raises(Failure, match=words):
            open_traces(names)
    assert len(list(Path("/proc/self/fd").iterdir())) == before


@pytest.mark.parametrize("late", [float("nan"), float("inf"), -1e300])
def test_an_impossible_wall_time_is_refused(tmp_path, late):
    with pytest.raises(Failure, match="impossible start time"):
        open_traces([Job().write(tmp_path / "a"), Job(host="b", late=late).write(tmp_path / "b")])


def test_one_host_keeps_its_clock_and_another_boot_is_moved_onto_it(tmp_path):
    block = [Block(5, None, 8)]
    jobs = [Job(block), Job(block, start_ns=10**12 + MS, late=900), Job(block, start_ns=10**9, late=60_000)]
    paths = [job.write(tmp_path / str(number)) for number, job in enumerate(jobs)]
    assert [event["alloc_ns"] - 10**12 for event in answer("script", paths[::-1])] == [5 * MS, 6 * MS, 60_005 * MS]


@pytest.mark.parametrize(("host", "peak"), [("a", 4096), ("b", 8192)])
def test_shared_memory_counts_once_on_each_host(tmp_path, host, peak):
    block = [Block(5, None, 4096, share=7)]
    jobs = [Job(block), Job(block, start_ns=10**12 + 1, host=host, pid=200)]
    paths = [job.write(tmp_path / str(number)) for number, job in enumerate(jobs)]
    assert answer("peak", paths)["bytes"] == peak
    assert [process["host"] for process in answer("stat", paths)["processes"]] == ["a", host]


def test_a_leak_keeps_its_rate_beside_a_later_recording(tmp_path):
    first = Job(LEAKING, length=1000, chunk=100).write(tmp_path / "a")
    second = Job(LEAKING, length=1000, chunk=100, start_ns=10**12 + 5000 * MS, late=5000).write(tmp_path / "b")
    (alone,), (both,) = answer("leaks", [first])["sites"], answer("leaks", [first, second])["sites"]
    assert both["kind"] == "never_freed"
    assert both["bytes_per_second"] == pytest.approx(alone["bytes_per_second"], rel=0.01)
    assert (both["live_bytes"], both["growth_bytes"], both["pids"]) == (250 << 20, alone["growth_bytes"], [100])
    assert answer("peak", [first, second])["bytes"] == answer("peak", [first])["bytes"]


def test_the_rates_of_recordings_that_ran_side_by_side_add_up(tmp_path):
    paths = [Job(LEAKING, length=1000, chunk=100, host=host, late=3).write(tmp_path / host) for host in "ab"]
    (alone,), (both,) = answer("leaks", paths[:1])["sites"], answer("leaks", paths)["sites"]
    assert both["bytes_per_second"] == pytest.approx(2 * alone["bytes_per_second"], rel=0.01)
    assert both["live_bytes"] == 2 * alone["live_bytes"]


def test_a_short_recording_keeps_its_leak_and_its_growth_beside_a_long_one(tmp_path):
    jobs = [Job(length=9000, chunk=900), Job(LEAKING, length=1000, chunk=100, host="b", late=3, pid=200)]
    for job in jobs:
        readings = np.arange(1, len(job.edges)) << 26
        job.tables["gauges"] = rows("gauges", read_ns=job.edges[1:], value=readings, process=1, gauge=Gauge.ANONYMOUS)
    paths = [job.write(tmp_path / job.host) for job in jobs]
    together, alone = answer("leaks", paths), [answer("leaks", [path])["growth"] for path in paths]
    assert [site["pids"] for site in together["sites"]] == [[200]]
    assert together["growth"] == {part: alone[0][part] + alone[1][part] for part in alone[0]}


def test_the_censuses_of_jobs_that_ran_in_turn_do_not_add_up(tmp_path):
    jobs = [Job([Block(None, None, 1000 + n)], start_ns=10**12 + 500 * n * MS, late=500 * n) for n in range(3)]
    paths = [job.write(tmp_path / str(number)) for number, job in enumerate(jobs)]
    assert answer("peak", paths)["bytes"] == 1002


def test_a_process_that_two_recorders_saw_is_pointed_out(tmp_path):
    paths = [Job().write(tmp_path / "a"), Job(start_ns=10**12 + MS).write(tmp_path / "b")]
    assert "both recorded process 100" in answer("stat", paths)["warnings"][0]


def test_every_column_is_renumbered_or_known_to_need_nothing():
    renumbered = {column.name for columns in SCHEMA.values() for column in columns if column.role is not Role.NUMBER}
    amounts = {"bytes", "weight", "value", "self_ns", "cost_ns", "work_ns", "seen_ns", "hits", "net_blocks"}
    codes = {"address", "tid", "device", "source", "state", "census", "outcome", "gauge", "evidence", "stretch"}
    codes |= {"domain", "tensor", "owner_tensor", "stream", "traits", "call", "caller", "depth"}
    amounts |= {"allocated", "reserved", "free"}
    assert {column for layout in LAYOUTS.values() for column in layout.names} <= renumbered | amounts | codes


def test_names_signatures_holders_and_links_follow_their_blocks(tmp_path):
    paths = []
    for number, host in enumerate("ab"):
        job = Job([Block(1, None, 8), Block(2, None, 8)], host=host, options={"tensors": True, "ops": True})
        job.definitions.frames[0] = frame(10 + number)
        job.definitions.names += [f"weight of {host}", "common"]
        job.definitions.signatures.append(Signature(number + 1))
        job.definitions.holdings.append(Holding(1, 1, host, "path", 8, 1, 8))
        job.definitions.threads[1, 100] = host
        job.tables = {
            "marks": rows("marks", id=[1, 2], owner=[0, 1], name=[1, 2]),
            "links": rows("links", block=[1], successor=[2]),
            "ops": rows("ops", end_ns=[job.at(5)], start_ns=[job.at(4)], process=[1], signature=[1], stack=[2]),
        }
        paths.append(job.write(tmp_path / host))
    (blocks, made), (marks, _), (links, _), (ops, _) = (
        everything(paths, name) for name in ("allocations", "marks", "links", "ops")
    )
    assert marks["id"].tolist() == blocks["id"].tolist() == [block for link in links.tolist() for block in link]
    assert marks["owner"].tolist() == [0, blocks["id"][0], 0, blocks["id"][2]]
    assert [made.names[name] for name in marks["name"]] == ["weight of a", "common", "weight of b", "common"]
    assert [made.signatures[number].arguments for number in ops["signature"]] == [1, 2]
    assert ops["stack"][0] == ops["stack"][1]
    held = [
        (h.path, made.threads[h.process, 100], made.frames[made.stacks[h.stack].frames[0]].line) for h in made.holdings
    ]
    assert held == [("a", "a", 10), ("b", "b", 11)]


def test_spans_keep_their_kinds_and_times_beside_another_recording(tmp_path):
    for host in "ab":
        job = Job([Block(1, None, 8)], host=host)
        job.definitions.names.append(f"wait on {host}")
        job.tables = {
            "spans": rows("spans", end_ns=[job.at(7)], start_ns=[job.at(4)], process=[1], kind=[1], stack=[1])
        }
        job.write(tmp_path / f"{host}.data")
    found = printed(
        "query", "-i", tmp_path, "--json", "SELECT host, kind, end_ns - start_ns AS ns FROM spans ORDER BY 1"
    )
    assert list(map(json.loads, found.splitlines())) == [
        {"host": h, "kind": f"wait on {h}", "ns": 3 * MS} for h in "ab"
    ]


def test_each_recording_keeps_its_own_weights(tmp_path):
    exact, budgeted = Job([Block(5, 6, 8)]), Job([Block(5, 6, 8, weight=3)], host="b").with_window(10)
    with open_traces([exact.write(tmp_path / "a"), budgeted.write(tmp_path / "b")]) as trace:
        view = View(trace)
        assert view.flow_weights(next(view.rows("allocations"))) == pytest.approx([1, 30])


def test_samples_at_different_rates_give_the_same_time(tmp_path):
    paths = []
    for host, hertz in (("a", 1000), ("b", 4000)):
        job = Job(host=host, length=1000, chunk=500, options={"cpu_hertz": hertz, "ops": host == "a"})
        times = job.start_ns + np.arange(1, hertz + 1) * (10**9 // hertz)
        job.tables["samples"] = rows("samples", time_ns=times, process=1, stack=1 + (host == "b"))
        paths.append(job.write(tmp_path / host))
    report = answer("report", paths)
    assert [line["self_ns"] for line in report["cpu"]["lines"]] == pytest.approx([1e9, 1e9], rel=0.1)
    assert "op times are in only 1 of the 2 recordings" in report["warnings"]


@pytest.mark.parametrize(
    ("devices", "is_shared"), [(["cuda", "cuda"], True), (["cuda", ""], False), (["cuda", "cpu"], False)]
)
def test_a_limit_to_one_device_is_that_of_the_whole_only_if_all_have_it(tmp_path, devices, is_shared):
    jobs = [Job(host=host, options={"device": device}) for host, device in zip("ab", devices, strict=True)]
    warnings = answer("stat", [job.write(tmp_path / job.host) for job in jobs])["warnings"]
    assert ("only the memory of cuda was recorded (--device)" in warnings) == is_shared
    assert any("differ in --device" in each for each in warnings) != is_shared


@pytest.mark.parametrize(
    "command",
    [
        "leaks --min-growth 1",
        "peak",
        "report -g -s site,op,node,thread",
        "stat",
        "script -g",
        "steps",
        "diff",
        "explain",
    ],
)
def test_several_empty_traces_give_an_empty_report(tmp_path, command):
    without_processes = Job(host="b")
    without_processes.definitions.processes.clear()
    paths = [Job().write(tmp_path / "a.data"), without_processes.write(tmp_path / "b.data")]
    for path in (*paths, tmp_path):
        inputs = [path, path] if command == "diff" else ["-i", path]
        assert "0 lost events" in printed(*command.split(), *inputs)
        assert "train.py" not in printed(*command.split(), *inputs, "--json")
