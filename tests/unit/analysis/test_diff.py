import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import MS, Block, Job, call, frame, printed, rows

from tracer.analysis.compare.matching import match_sites
from tracer.model.definitions import Frame, Origin

KIB = 1 << 10
SOURCES = ["batch = next(loader)", "hidden = encode(batch)", "loss = criterion(hidden)", "history.append(loss.clone())"]


def training(steps=20, period=10, sizes=(KIB, 8 * KIB, KIB), leak=0, first_line=1, file="/job/train.py", **options):
    """Each step makes one block of each size at its own line, and frees them all before the next."""
    blocks = [
        Block(step * period + 1 + site, step * period + 8 if site < 3 else None, size, site)
        for step in range(steps)
        for site, size in enumerate((*sizes, leak))
        if size
    ]
    sites = [(frame(first_line + n, source, file=file), f"aten::op{n}") for n, source in enumerate(SOURCES)]
    return Job(blocks, sites, length=steps * period, chunk=50, **options)


@pytest.fixture
def write(tmp_path):
    return lambda *jobs: [job.write(tmp_path / f"{number}.data") for number, job in enumerate(jobs)]


def compared(*arguments):
    return json.loads(printed("diff", "--json", *arguments))


def changes(amounts):
    return [amounts[key]["change"] for key in ("allocated_bytes", "count", "growth_bytes")]


def test_a_longer_slower_run_from_another_folder_has_not_changed(write):
    paths = write(training(), training(steps=33, period=17, first_line=40, file="/elsewhere/train.py"))
    diff = compared(*paths, "--threshold", "0")
    assert diff["per"] == "step"
    assert (diff["a"]["step_ns"], diff["b"]["step_ns"]) == (10 * MS, 17 * MS)
    assert diff["totals"]["allocated_bytes"] == {"a": 10 * KIB, "b": 10 * KIB, "change": 0}
    assert sorted((site["was"]["line"], site["line"], site["status"]) for site in diff["sites"]) == [
        (line, line + 39, "same") for line in (1, 2, 3)
    ]
    assert "No line's allocations changed" in printed("diff", *paths)


def test_a_larger_block_and_a_new_leak_are_charged_to_their_lines(write):
    paths = write(training(), training(sizes=(KIB, 24 * KIB, KIB), leak=100, first_line=5))
    diff = compared(*paths)
    larger, leak, *same = diff["sites"]
    assert (larger["source"], larger["op"], changes(larger)) == (SOURCES[1], "aten::op1", [16 * KIB, 0, 0])
    assert (leak["status"], leak["was"], changes(leak)) == ("new", None, [100, 1, 100])
    assert {site["status"] for site in same} == {"same"}
    assert diff["totals"]["peak_bytes"] == {"a": 10 * KIB, "b": 26 * KIB + 2000, "change": 16 * KIB + 2000}
    assert "train.py:6 in step (was line 2)" in printed("diff", *paths)
    assert compared(*paths[::-1])["sites"][1]["status"] == "gone"


@pytest.mark.parametrize(
    ("threshold", "status"),
    [
        *[("10%", 3), ("200%", 0), ("allocated=1k", 0), ("allocated=1023", 3), ("20k", 0), ("19k", 3)],
        *[("growth=10%", 0), ("growth=9%", 3), ("count=1", 0), ("count=30%", 3), ("time=1ms", 1)],
        *[("speed=1", 2), ("-5%", 2), ("count=1k", 2), ("", 2)],
    ],
)
def test_a_threshold_sets_the_status(write, threshold, status):
    paths = write(training(), training(leak=KIB))
    result = call("diff", *paths, "--threshold", threshold)
    assert result.exit_code == status
    assert ("over the threshold" in result.stdout) == (status == 3)
    if status == 3:
        assert call("diff", *paths[::-1], "--threshold", threshold).exit_code == 0


def test_two_ranges_of_one_recording_can_be_compared(write):
    job = training(steps=40, leak=64)
    job.blocks = [block for block in job.blocks if block.site < 3 or block.born > 200]
    (path,) = write(job)
    assert changes(compared(path, "-a", "..200ms", "-b", "-200ms..")["totals"]) == [64, 1, 64]
    assert call("diff", path).exit_code == call("diff", path, "-a", "2..1").exit_code == 2
    assert "has none of" in str(call("diff", path, "-b", "1h..").exception)


def test_without_steps_it_is_per_second_and_says_so(write):
    paths = write(training(), Job([Block(1, None, 500)], length=500))
    diff = compared(*paths)
    assert (diff["per"], diff["a"]["steps"]) == ("second", None)
    assert diff["totals"]["allocated_bytes"] == {"a": 1000 * KIB, "b": 1000, "change": 1000 - 1000 * KIB}
    assert "no steps were found in B, so the figures are per second" in printed("diff", *paths)
    assert compared(paths[0], paths[0], "--per-second")["notes"] == []


def test_samples_count_for_what_they_stand_for(write):
    sampled = training(options={"sample_bytes": 4096})
    sampled.blocks = [block._replace(weight=4) for block in sampled.blocks if block.born // 10 % 4 == 0]
    diff = compared(*write(training(), sampled))
    assert changes(diff["totals"]) == [0, 0, 0]
    assert "the figures of B are estimates from samples" in diff["notes"]


def test_only_the_rank_with_a_budget_is_scaled_up_and_its_peak_is_unknown(tmp_path, write):
    (tmp_path / "ranks").mkdir()
    budgeted = training(host="b").with_window(50)
    budgeted.blocks = [block for block in budgeted.blocks if block.born < 50]
    for job in (training(), budgeted):
        job.write(tmp_path / "ranks" / f"{job.host}.data")
    paths = [*write(training()), tmp_path / "ranks"]
    totals = compared(*paths)["totals"]
    assert totals["count"] == {"a": 300, "b": 600, "change": 300}
    assert totals["growth_bytes"] is totals["peak_bytes"] is None
    assert [call("diff", *paths, "-t", limit).exit_code for limit in ("50%", "peak=50%")] == [3, 1]


def test_op_time_is_compared_where_both_have_it(write):
    jobs = [training(options={"ops": True}), training(steps=30, options={"ops": True}), training()]
    for job, cost in zip(jobs[:2], (1000, 1500), strict=True):
        ends = [job.at(time) for time in range(5, job.length, 10)]
        job.tables["ops"] = rows("ops", end_ns=ends, start_ns=ends, self_ns=cost, stack=2, process=1)
    a, b, untimed = write(*jobs)
    (op,) = compared(a, b)["ops"]
    assert (op["name"], op["self_ns"]["change"], op["calls"]["change"]) == ("aten::op1", 500, 0)
    assert [call("diff", a, b, "-t", limit).exit_code for limit in ("time=49%", "time=500ns")] == [3, 0]
    diff = compared(a, untimed)
    assert diff["ops"] is diff["totals"]["op_ns"] is None
    assert "only A has the time" in diff["notes"][0]


def test_a_recording_without_ops_is_compared_by_site_alone(write):
    plain = training()
    plain.definitions.stacks = [dataclasses.replace(stack, ops=None) for stack in plain.definitions.stacks]
    assert [(s["op"], s["status"]) for s in compared(*write(training(), plain))["sites"]] == [(None, "same")] * 3


def test_each_rank_is_measured_in_its_own_steps(tmp_path):
    for name, period in (("a", 10), ("b", 23)):
        (tmp_path / name).mkdir()
        training().write(tmp_path / name / "0.data")
        training(period=period, host="other").write(tmp_path / name / "1.data")
    totals = compared(tmp_path / "a", tmp_path / "b" / "*.data")["totals"]
    assert totals["allocated_bytes"] == {"a": 20 * KIB, "b": 20 * KIB, "change": 0}


@given(st.lists(st.sampled_from(["x = f(x)", "x = g(x)", "y = x + 1"]), max_size=12), st.integers(0, 3), st.randoms())
def test_lines_that_read_the_same_keep_their_order(sources, shift, chance):
    old = [frame(line, source) for line, source in enumerate(sources)]
    order = chance.sample(range(len(old)), len(old))
    new = [frame(line + shift, sources[line], file="/new/train.py") for line in order]
    assert match_sites(old, new) == {line: at for at, line in enumerate(order)}


def native(library):
    return Frame("kernel", None, None, Origin.NATIVE, library=library)


@pytest.mark.parametrize(
    ("old", "new", "pairs"),
    [
        pytest.param(
            [frame(1, "a()"), frame(2, "b()")], [frame(1, "b()"), frame(2, "a()")], {0: 1, 1: 0}, id="swapped"
        ),
        pytest.param([frame(1, "y = ones(64)")], [frame(3, "y = ones(128)")], {0: 0}, id="edited"),
        pytest.param([frame(1, "y = ones(64)")], [frame(1, "return model(batch)")], {}, id="replaced"),
        pytest.param([frame(1)], [frame(9, name="renamed")], {0: 0}, id="function renamed"),
        pytest.param([frame(1)], [frame(9, file="/job/copy.py")], {0: 0}, id="file renamed"),
        pytest.param([frame(1, None), frame(2, None)], [frame(2, None), frame(3, None)], {0: 0, 1: 1}, id="no source"),
        pytest.param([frame(1, None), frame(2, None)], [frame(2, None)], {1: 0}, id="no source, and one fewer"),
        pytest.param(
            [frame(1, file="/a/bert/model.py"), frame(1, file="/a/gpt/model.py")],
            [frame(1, file="/b/gpt/model.py"), frame(1, file="/b/bert/model.py")],
            {0: 1, 1: 0},
            id="files of one name",
        ),
        pytest.param([None, native("/a/libx.so")], [native("/b/libx.so"), None], {0: 1, 1: 0}, id="native"),
    ],
)
def test_sites_are_matched_across_edits_and_renames(old, new, pairs):
    assert match_sites(old, new) == pairs
