"""Faults from real bug reports in which no tensor leaks."""

import json
import re

import pytest
from harness import CASES, COMMAND, Started, marked_line, run
from heaps import record_heap

# The domain, the holder, and something else that the user must be told.
LEAKS = {
    "tokenizer_cache": ("python", "__main__.tokenizer.memo", r"types: str"),
    "python_log_grows": ("python", "__main__.history", r"types: float"),
    "figures_not_closed": ("python", "matplotlib._pylab_helpers.Gcf.figs", r"plt\.close"),
    "extension_string_leak": ("malloc", None, r"allocated by .*ToImpl.*libtag\.so"),
    "malloc_beside_churn": ("malloc", None, r"/s ±\d+%, about"),
}


@pytest.mark.parametrize("name", LEAKS)
def test_leaks_names_the_line_and_its_holder(live, name):
    (domain, holder, words), path = LEAKS[name], CASES / f"{name}.py"
    options = ["--holders"] if holder else []
    trace = record_heap(live, live.start(path, 600), domain, *options)
    report = trace.json("leaks")
    site = report["sites"][0]
    assert (report["answer"], site["file"], site["line"]) == ("leak", str(path), marked_line(path))
    assert (site["domain"], site["site_is_guess"]) == (domain, False)
    if holder:
        assert site["holders"][0]["path"] == report["containers"][0]["path"] == holder
    assert 0 < report["explained_bytes"] <= report["growth"]["total"]
    failed = run("leaks", "-i", trace.path, "--fail-over", "1M")
    assert failed.returncode == 3
    assert re.search(words, failed.stdout)


def test_a_mapped_file_that_grows_resident_is_named_and_is_no_leak(live):
    trace = live.record(live.start(CASES / "memmap_pages.py", 600), "-d", 6, "--heap").finish()
    report = trace.json("leaks")
    assert (report["answer"], report["sites"]) == ("no_leak", [])
    assert report["mapped_files"][0]["path"].endswith("/tokens.bin")
    assert re.search(r"tokens\.bin .* reclaimable", " ".join(trace.text("leaks").split()))


def first_with(top, answer, words=""):
    """Returns the first of `top`'s snapshots that has this answer, with these words in its evidence."""
    snapshots = (json.loads("{" + top.out.until("{")) for _ in range(100))
    found = next((each for each in snapshots if each["answer"] == answer and words in each["evidence"]), None)
    assert found, top.err.rest()
    return found


def test_top_gives_no_all_clear_while_memory_grows_that_is_no_tensor(live):
    target = live.start(CASES / "tokenizer_cache.py", 600)
    first_with(live.keep(Started([*COMMAND, "top", "-p", target.pid, "--json", "-c", 100])), "undecided", "--heap")


def test_top_shows_the_line_with_its_domain(live):
    target = live.start(path := CASES / "tokenizer_cache.py", 600)
    top = live.keep(Started([*COMMAND, "top", "-p", target.pid, "--heap", "--json", "-s", "growth", "-c", 100]))
    last = first_with(top, "leak")
    assert last["rows"][0]["line"] == marked_line(path)
    assert last["rows"][0]["heap_domain"] == "python"
    assert last["heap_bytes"]["python"] >= last["rows"][0]["live_bytes"] > last["live_bytes"]["cpu"]
