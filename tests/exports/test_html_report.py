"""The page, in Chromium."""

import made_up
import pytest
from harness import TESTS
from made_up import ESCAPED, MS, STEPS, command, report
from pages import press, select

from tracer.reports.parts.text import duration, share, size

CORPUS = TESTS / "corpus/traces"
RANKS = CORPUS / "time/one_rank_logs_histograms.data"


@pytest.fixture
def job(tmp_path):
    return made_up.job(tmp_path / "job.data")


def test_the_page_opens_with_the_findings_of_explain_and_has_the_leaks_of_leaks(show, job):
    page, (leak,), answer = show(job), report("leaks", job)["sites"], report("explain", job)
    assert page.inner_text("h1") == answer["summary"] and answer["findings"][0]["cause"] == "leak"
    for card, finding in zip(page.locator("#findings li").all_inner_texts(), answer["findings"], strict=True):
        assert all(words in card for words in (f"job.py:{finding['line']}", finding["advice"], *finding["evidence"]))
    growth = page.locator("#growth > p").all_inner_texts()
    assert growth[1].startswith("Host memory grew by") and set(growth) <= set(command("leaks", "-i", job).splitlines())
    figures = size(leak["live_bytes"]), f"{size(leak['bytes_per_second'])}/s"
    assert all(words in page.inner_text("#leaks") for words in (*figures, "step(2)", "step[*]"))
    name, _, _, calls, *_ = page.inner_text("#ops tbody tr").split("\t")
    assert (name, calls) == ("step_op", str(STEPS))
    assert duration(STEPS * 8 * MS) in page.inner_text("#ops tbody tr")
    assert all(words in page.inner_text("#legend") for words in ("job.py:2 in step", "RSS", "steps"))
    assert page.is_hidden("#estimate")


def test_a_job_with_no_finding_has_what_was_checked(show):
    page = show(CORPUS / "contended/plain_training.data")
    assert page.inner_text("h1").startswith("No findings") and page.is_hidden("#findings")
    assert "Leak?\nno: the floor is flat" in page.inner_text("#checks")


def test_the_flame_graph_follows_the_measure_and_the_selection(show, job):
    page, cpu = show(job), ("--device", "cpu")

    def total():
        return page.inner_text("#selection b")

    assert total() == size(report("peak", job)["bytes"])
    expected = {
        "Leaked": size(STEPS << 16),
        "CPU time": duration(STEPS * 10 * MS),
        "Op time": duration(STEPS * 10 * MS),
        "Allocated": size(report("stat", job, *cpu)["allocated_bytes"]),
    }
    for measure, amount in expected.items():
        press(page, measure, "#measures")
        assert total() == amount
    select(page, 0.7375, 0.2375)
    assert total() == size(report("stat", job, "--since", "0.95", "--until", "2.95", *cpu)["allocated_bytes"])
    press(page, "Live")
    assert total() == size(report("peak", job, "--since", "0.95", "--until", "2.95")["bytes"])
    # The shared block has lost its first mapping by now, and stays with that line.
    select(page, 0.6125, 0.6125)
    assert total() == size(report("peak", job, "--since", "2.45", "--until", "2.45")["bytes"])
    assert page.get_by_title("488.3 KiB").and_(page.get_by_title("job.py:4 in step")).count() == 1
    press(page, "By category")
    assert "parameter\n3.0 MiB" in page.inner_text("#legend")
    press(page, "Everything")
    press(page, "cuda:1")
    assert total() == "4.0 KiB"


def test_the_flame_graph_zooms_and_searches(show, job):
    page = show(job)
    page.fill("#search", "JOB.py:2 in step")
    assert page.inner_text("#matched").startswith(f"{size(STEPS << 16)} matches")
    box = page.locator("#flame .match")
    box.click()
    assert box.bounding_box()["width"] == page.locator("#flame").bounding_box()["width"]
    assert "job.py:1" not in page.inner_text("#flame")
    page.keyboard.press("Escape")
    assert "job.py:1" in page.inner_text("#flame")


def test_estimates_are_marked(show, tmp_path):
    page = show(made_up.job(tmp_path / "sampled.data", weight=41))
    assert page.is_visible("#estimate") and page.inner_text("#selection b").startswith("~")


def test_a_recording_of_clock_samples_alone_shows_cpu_time(show, tmp_path):
    page = show(made_up.job(tmp_path / "cpu.data", memory=False, ops=False))
    assert page.inner_text("#timeline-title") == "CPU time"
    assert page.inner_text("#selection b") == duration(STEPS * 10 * MS)


def test_hostile_names_stay_text(show, tmp_path):
    page = show(made_up.hostile(tmp_path / "hostile.data"))
    for part in ("#findings", "#legend", "#flame", "#leaks", "#ops", "#text"):
        assert ESCAPED in page.text_content(part)
    assert page.locator("img").count() == 0


def test_an_empty_trace_gives_a_page_that_says_so(show, tmp_path):
    page = show(made_up.empty(tmp_path / "empty.data"))
    assert page.is_visible("#nothing") and page.is_hidden("#timeline")


def test_a_sprawling_trace_gives_a_small_page_with_the_same_totals(show, tmp_path, monkeypatch):
    """The page's limits are lowered, so that a trace that is quick to write exceeds them."""
    monkeypatch.setattr("tracer.analysis.memory.history._MOST_GROUPS", 400)
    monkeypatch.setattr("tracer.reports.exports.page.data._BUDGET", 200_000)
    trace = made_up.sprawling(tmp_path / "large.data", stacks=500, blocks=20_000, depth=5)
    page = show(trace)
    assert (tmp_path / "report.html").stat().st_size < 350_000
    assert "[smaller stacks]" in page.inner_text("#flame")
    sums = page.evaluate("['live', 'allocated'].map((series) => totalOf(data.scopes[0].devices[0].rows, series))")
    assert (max(sums[0]), sum(sums[1])) == (report("peak", trace)["bytes"], report("stat", trace)["allocated_bytes"])


@pytest.mark.parametrize("name", ["contended/losses_kept", "budget/tracebacks_kept", "heap/predictions_kept_as_arrays"])
def test_what_is_leaked_equals_the_table_of_leaks(show, name):
    page, sites = show(trace := CORPUS / f"{name}.data"), report("leaks", trace)["sites"]
    press(page, "Leaked")
    total = size(sum(each["live_bytes"] for each in sites))
    assert page.inner_text("#selection b").lstrip("~") == total and total in page.inner_text("#leaks > p")


def test_figures_are_rounded_as_in_the_terminal(show, job):
    numbers = [20_185_088, 2**50 - 1, *range(0, 40_000, 50), *range(0, 9 << 20, 1 << 18)]
    numbers += range(0, 10**10, 250 * 10**6)
    script = "(numbers) => numbers.map((each) => [size(each), size(-each - 1), duration(each), share(each, 1600)])"
    expected = [[size(each), size(-each - 1), duration(each), share(each, 1600)] for each in numbers]
    assert show(job).evaluate(script, numbers) == expected and expected[0][0] == "19.2 MiB"


def test_each_process_can_be_chosen_and_has_its_own_peak(show, job):
    page = show(job)
    assert page.locator("#scopes option").all_inner_texts() == ["all 2 processes", "process 100", "process 101"]
    for pid in (100, 101):
        page.select_option("#scopes", label=f"process {pid}")
        assert page.inner_text("#selection b") == size(report("peak", job, "--pid", pid)["bytes"])


def test_hosts_whose_processes_have_the_same_pids_are_told_apart(show, job, tmp_path):
    other = made_up.job(tmp_path / "other.data", host="node-b")
    page = show(job, "-i", other)
    page.select_option("#scopes", label="process 100 on node-b")
    assert page.inner_text("#selection b") == size(report("peak", other, "--pid", 100)["bytes"])


def test_a_time_trace_has_each_ranks_split_and_ranked_ops_and_lines(show):
    page, answer = show(RANKS), report("report", RANKS)
    for row, rank in zip(page.locator("#splits li").all_inner_texts(), answer["wall"]["processes"], strict=True):
        waiting = share(rank["split"]["collectives_ns"], rank["wall_ns"])
        assert f"(rank {rank['rank']})" in row and f"{waiting} in collectives" in row
    op, line = answer["cpu"]["ops"][0], answer["wall"]["lines"][0]
    assert page.inner_text("#ops tbody tr").split("\t") == [op["name"], duration(op["self_ns"])]
    assert all(each in page.inner_text("#lines tbody tr") for each in (f":{line['line']} ", duration(line["wall_ns"])))
    page.select_option("#scopes", index=2)
    rank = answer["wall"]["processes"][1]["pid"]
    samples = report("report", RANKS, "--pid", rank)["cpu"]["samples"]
    assert page.inner_text("#selection b") == duration(samples * (10**9 // 99))


def test_the_legend_of_time_is_of_the_whole_selection(show, tmp_path):
    page = show(made_up.job(tmp_path / "cpu.data", memory=False, ops=False))
    select(page, 0.2375, 0.7375)
    assert f"job.py:1 in step\n{duration(STEPS // 2 * 10 * MS)}, 100.0%" in page.inner_text("#legend")


def test_the_heap_can_be_stacked_by_its_kinds(show):
    page = show(trace := CORPUS / "heap/predictions_kept_as_arrays.data")
    press(page, "By kind")
    rows = report("peak", trace, "--sort", "domain")["rows"]
    assert len(rows) > 1 and all(f"{row['domain']}\n{size(row['bytes'])}" in page.inner_text("#legend") for row in rows)


@pytest.mark.parametrize("until", ["4", "0.012", "0.0101"])
@pytest.mark.parametrize("memory", [True, False])
def test_the_labels_of_each_axis_differ(show, tmp_path, memory, until):
    since = "0.01" if until == "0.0101" and memory else "0"
    page = show(made_up.job(tmp_path / "job.data", memory=memory), "--since", since, "--until", until)
    axes = page.evaluate("explorer.timeline.plot.axes.filter((axis) => axis.show).map((axis) => axis._values)")
    assert axes
    for labels in axes:
        assert len(set(labels)) == len(labels) > 1
