"""Reports fit the terminal, lead with their result, and fold their small rows."""

import made_up
import pytest
from harness import TESTS, output_of
from hypothesis import given
from hypothesis import strategies as st
from made_up import command, report
from rich.cells import cell_len

from tracer.reports.parts import text
from tracer.reports.parts.fitting import fitted, paragraph, shortened

RELEASED, CORPUS = TESTS / "released/traces", TESTS / "corpus/traces"
LONG = "/mnt/shared/" + "experiments/" * 12 + "train.py"
words = st.text("ab/.:1 漢<-#", max_size=300)


def widest(output):
    return max(map(cell_len, output.splitlines()))


@pytest.mark.parametrize("columns", [80, 120])
@pytest.mark.parametrize("name", ["explain", "leaks", "peak", "report -g", "steps", "stat"])
def test_a_report_fits_its_columns(name, columns, tmp_path):
    traces = made_up.job(tmp_path / "a.data", file=LONG), made_up.hostile(tmp_path / "b.data"), RELEASED / "gpu.data"
    for trace in traces:
        output = command(*name.split(), "-i", trace, env={"COLUMNS": str(columns)})
        assert widest(output) <= columns


def test_a_pipe_has_120_columns(tmp_path, monkeypatch):
    monkeypatch.delenv("COLUMNS")
    assert widest(output_of("peak", "-i", made_up.job(tmp_path / "a.data", file=LONG * 2))) in range(108, 121)


def test_a_long_path_loses_its_first_folders_and_keeps_its_line(tmp_path):
    output = command("peak", "-i", made_up.job(tmp_path / "a.data", file=LONG), env={"COLUMNS": "100"})
    assert "  …/experiments/experiments/experiments/train.py:2 in step  " in output


def test_a_split_of_time_that_is_too_wide_goes_on_in_a_second_table():
    trace = CORPUS / "time/one_rank_logs_histograms.data"
    wide, narrow = (command("steps", "-i", trace, "-n", 1, env={"COLUMNS": each}) for each in ("200", "60"))

    def means(output):
        return [word for line in output.splitlines() if line.startswith("  mean") for word in line.split()[1:]]

    assert widest(narrow) <= 60 and narrow.count("  mean") == 2 and means(narrow) == means(wide)


@given(st.lists(words, max_size=3), st.integers(40, 130))
def test_any_lines_fit_and_lose_nothing_but_folders(lines, columns):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", str(columns))
        wrapped = [*fitted(lines), *paragraph(" ".join(lines), " " * 30)]
        plain = [line.replace("/", "").replace("#", "") for line in lines]
        assert "".join(fitted(plain)).replace(" ", "") == "".join(plain).replace(" ", "")
    assert all(cell_len(line) <= columns for line in wrapped)


@given(st.lists(st.tuples(words, words), max_size=4), st.integers(40, 130))
def test_any_table_fits_and_keeps_its_numbers(rows, columns):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", str(columns))
        _, *lines = text.table(["Count", "Site", "Source"], [["1,234,567", *row] for row in rows], 1)
    assert len(lines) == len(rows)
    assert all(cell_len(line) <= columns and line.startswith("  1,234,567") for line in lines)


def test_wide_letters_keep_a_table_in_line():
    assert text.table(["Op", "Site"], [["张量", "a"], ["abcd", "b"]], 0)[1:] == ["  张量  a", "  abcd  b"]


@pytest.mark.parametrize(
    ("width", "expected"),
    [
        (62, "…/bert/model.py:7 in forward <- …/job.py:9 in main"),
        (30, "…/model.py:7 <- …/job.py:9"),
        (24, "…/model.py:7 in forward"),
        (12, "…/model.py:7"),
    ],
)
def test_a_site_gives_up_its_line_last(width, expected):
    site = "models/bert/model.py:7 in forward <- /home/user/some-long-project/job.py:9 in main"
    assert shortened(site, width) == expected


def test_small_rows_are_folded_unless_a_limit_is_given():
    trace = CORPUS / "contended/trainer_with_a_hook.data"
    peak = report("peak", trace)
    small = sum(200 * row["bytes"] < peak["bytes"] for row in peak["rows"])
    assert small and f"and {small} more under 0.5%" in command("peak", "-i", trace)
    assert command("peak", "-i", trace, "-n", 100).count("% ") == len(peak["rows"])


def test_a_line_that_allocates_little_and_keeps_it_is_not_folded():
    trace = CORPUS / "contended/predictions_kept.data"
    rows = report("report", trace)["rows"][: text.ROWS]
    live = sum(row["live_bytes"] for row in rows)
    kept = [row for row in rows if row["line"] and row["share"] < 0.005 and 100 * row["live_bytes"] > live]
    assert kept and all(f":{row['line']} in {row['name']}" in command("report", "-i", trace) for row in kept)


@pytest.mark.parametrize(("name", "result"), [("leaks", "Leak: "), ("peak", "Peak on "), ("report", "Most allocated")])
def test_the_result_comes_first_and_the_first_line_points_to_the_warnings(name, result):
    title, _, first, *rest = command(name, "-i", RELEASED / "tensors.data").splitlines()
    assert title.endswith("1 warning (see below)") and first.startswith(result) and rest[-1].startswith("# warning")
