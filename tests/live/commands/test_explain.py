"""`explain` on running jobs and on commands, with and without root."""

import json
import signal
import sys
import time

import pytest
from harness import AS_NOBODY, COMMAND, TARGETS, Reports, Started, assert_refused, code_of, marked_line, run

FAULTS = TARGETS / "faults.py"
VIEWS, VIEWS_PER_SECOND = marked_line(FAULTS, "# VIEWS"), 100 * 128 * 128 * 4
OBJECTS = marked_line(FAULTS, "# OBJECTS")


def explain(live, *arguments, command=COMMAND):
    result = run("explain", "--json", *arguments, cwd=live.folder, command=command)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) | {"messages": result.stderr}


def test_with_no_option_a_leak_has_its_line_its_holder_and_its_cure_and_the_trace_is_kept(live, open_page):
    target = live.start("faults.py", "views")
    pristine = code_of(target.pid, "libc10.so")
    answer = explain(live, "-p", target.pid, "--html", "page.html")
    first = answer["findings"][0]
    assert (first["cause"], first["line"], first["holder"]) == ("leak", VIEWS, "__main__.kept[*]")
    assert ".clone()" in first["advice"] and first["bytes_per_second"] == pytest.approx(VIEWS_PER_SECOND, rel=0.2)
    assert code_of(target.pid, "libc10.so") == pristine

    trace = Reports(live.folder / answer["trace"])
    assert trace.json("explain")["summary"] == answer["summary"]
    assert trace.json("leaks")["sites"][0]["line"] == first["line"] and trace.json("report")["wall"]["processes"]
    assert open_page(live.folder / "page.html").inner_text("h1") == answer["summary"]


def test_a_job_that_is_too_busy_for_the_budget_is_seen_in_windows_and_still_has_its_holder(live):
    answer = explain(live, "-p", live.start("faults.py", "busy").pid)
    first = answer["findings"][0]
    assert (first["line"], first["holder"]) == (VIEWS, "__main__.kept[*]")
    assert answer["estimate"] and answer["budget"]["coverage"] < 1


def test_growth_that_is_no_tensor_has_the_heap_followed_for_its_line_and_its_holder(live):
    target = live.start("faults.py", "objects")
    pristine = code_of(target.pid, "libc.so.6")
    answer = explain(live, "-p", target.pid)
    assert "the heap is followed from now on" in answer["messages"]
    (finding,) = answer["findings"]
    assert (finding["cause"], finding["line"], finding["holder"]) == ("leak", OBJECTS, "__main__.log")
    assert finding["bytes_per_second"] == pytest.approx(100 * 100_000, rel=0.3)
    assert code_of(target.pid, "libc.so.6") == pristine
    assert Reports(live.folder / answer["trace"]).json("leaks")["sites"][0]["line"] == OBJECTS


def test_with_no_heap_such_growth_has_its_container_and_no_line(live):
    answer = explain(live, "-p", live.start("faults.py", "objects").pid, "--no-heap")
    assert "Python's containers are compared" in answer["messages"]
    (finding,) = answer["findings"]
    assert (finding["cause"], finding["line"], finding["holder"]) == ("leak", None, "__main__.log")


def test_the_exit_of_a_job_that_was_running_is_no_slowness(live):
    target = live.start("faults.py", "exits")
    explaining = live.keep(Started([*COMMAND, "explain", "--json", "-p", target.pid], cwd=live.folder))
    explaining.err.until("tensorsnoop: attached")
    time.sleep(3)
    target.popen.send_signal(signal.SIGUSR1)
    assert json.loads(explaining.out.rest())["findings"] == []
    assert explaining.wait() == 0


def test_a_hang_is_the_only_finding_also_without_root_or_bpf(live):
    target = live.ready(live.keep(Started([*AS_NOBODY, sys.executable, FAULTS, "hang"])))
    without_bpf = ["setpriv", "--bounding-set=-bpf,-perfmon,-sys_admin"]
    for prefix, obstacle in (([], ""), (AS_NOBODY, "needs root"), (without_bpf, "BPF")):
        answer = explain(live, "-p", target.pid, command=[*prefix, *COMMAND])
        (finding,) = answer["findings"]
        assert (finding["cause"], finding["line"]) == ("hang", marked_line(FAULTS, "# HANG"))
        if obstacle:
            assert obstacle in answer["not_recorded"] and answer["trace"] is None
        else:
            assert answer["trace"] and not answer.get("not_recorded")


@pytest.mark.parametrize(("prefix", "message"), [([], "attached"), (AS_NOBODY, "the job seems to hang")])
def test_a_job_that_goes_on_after_a_pause_does_not_hang(live, prefix, message):
    target = live.ready(live.keep(Started([*prefix, sys.executable, FAULTS, "none"])))
    target.popen.send_signal(signal.SIGSTOP)
    command = [*prefix, *COMMAND, "explain", "--json", "-d", 5, "-p", target.pid]
    explaining = live.keep(Started(command, cwd=live.folder))
    explaining.err.until(f"tensorsnoop: {message}")
    target.popen.send_signal(signal.SIGCONT)
    checks = {each["check"]: each["outcome"] for each in json.loads(explaining.out.rest())["checks"]}
    assert (checks["hang"], explaining.wait()) == ("clear", 0)


def test_without_root_a_holder_that_keeps_growing_is_named_and_so_is_what_is_missing(live):
    target = live.ready(live.keep(Started([*AS_NOBODY, sys.executable, FAULTS, "views"])))
    answer = explain(live, "-p", target.pid, "-d", 3, command=[*AS_NOBODY, *COMMAND])
    (finding,) = answer["findings"]
    assert (finding["holder"], finding["line"], answer["trace"]) == ("__main__.kept[*]", None, None)
    assert finding["bytes_per_second"] == pytest.approx(VIEWS_PER_SECOND, rel=0.2)
    assert answer["not_recorded"].startswith("recording needs root. Run: sudo ")
    unchecked = [each["check"] for each in answer["checks"] if each["outcome"] == "not_checked"]
    assert unchecked == ["out_of_memory", "slowness"]


def test_without_root_a_container_that_keeps_growing_is_named(live):
    target = live.ready(live.keep(Started([*AS_NOBODY, sys.executable, FAULTS, "objects"])))
    (finding,) = explain(live, "-p", target.pid, "-d", 3, command=[*AS_NOBODY, *COMMAND])["findings"]
    assert finding["holder"] == "__main__.log"
    assert finding["bytes_per_second"] == pytest.approx(100 * 100_000, rel=0.2)


def test_a_command_keeps_its_status_and_its_start_up_is_neither_a_finding_nor_in_the_timeline(live, open_page):
    program = """if True:
        import gc, sys, time, torch
        torch.set_num_threads(1)
        model = torch.nn.Linear(256, 256)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        gc.freeze()
        for _ in range(60):
            model(torch.ones(64, 256)).sum().backward()
            optimizer.step()
            time.sleep(0.05)
        sys.exit(7)"""
    result = run("explain", "--json", "--html", "page.html", "--", sys.executable, "-c", program, cwd=live.folder)
    answer = json.loads(result.stdout)
    assert (result.returncode, answer["findings"], answer["time"]["steps"]) == (7, [], 58)
    assert "exited with status 7, and the trace does not show why" in answer["summary"]
    page = open_page(live.folder / "page.html")
    assert "of start-up" in page.inner_text("#notes") and page.evaluate("data.start") > 0
    assert "exited with status 7" in page.inner_text("#notes")


def test_bad_usage_is_refused_before_anything_is_recorded(live, bare, tmp_path):
    pid = bare().pid

    def refused(words, *arguments, status=2):
        assert_refused(run("explain", *arguments, cwd=tmp_path), *words, status=status)

    refused(["one of -p"], "-p", pid, "-i", "trace")
    refused(["cannot go with -i"], "-i", "trace", "-d", 3)
    refused(["file of its own"], "-p", pid, "--html", "./tensorsnoop.data")
    refused(["missing/page.html", "--html"], "-p", pid, "--html", "missing/page.html", status=1)
    refused(["missing/trace", "-o"], "-p", pid, "-o", "missing/trace", status=1)
    refused(["no process 4999999"], "-p", 4999999, status=1)
    refused(["not a PyTorch process"], "-p", live.keep(Started(["sleep", "100"])).pid, status=1)
    assert not list(tmp_path.iterdir())
