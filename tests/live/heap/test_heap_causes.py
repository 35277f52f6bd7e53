"""Each way in which the heap can grow gets its line, and each known cause its cure."""

import os

import pytest
from harness import TARGETS, eventually, marked_line
from heaps import record_heap

PROGRAM = TARGETS / "heap_causes.py"


def leaks_of(live, way, domain):
    return record_heap(live, live.start(PROGRAM, way), domain).json("leaks")


@pytest.mark.parametrize("cause", ["profiler", "onednn_cache", "autograd_nodes", "compiler_caches"])
def test_a_known_cause_gets_its_cure(live, cause):
    report = leaks_of(live, cause, "python" if cause == "compiler_caches" else "malloc")
    site = [*report["sites"], *report["suspects"]][0]
    assert site["known_cause"] == cause
    assert site["advice"]


def test_freed_memory_in_the_arenas_of_threads_gets_its_cure(live):
    recording = live.record(live.start(PROGRAM, "arenas"))
    eventually(lambda: (recording.trace.json("leaks")["growth"] or {}).get("heap_free", 0) > 80 << 20)
    assert "MALLOC_ARENA_MAX=2" in recording.stop().text("leaks")


@pytest.mark.parametrize(
    ("way", "domain", "first_type"),
    [
        ("threads", "mmap", ["thread stack"]),
        ("system_call", "mmap", []),
        ("growing_buffer", "python", ["bytes"]),
        ("in_a_worker", "python", ["bytes"]),
    ],
)
def test_each_way_of_growing_has_its_line_domain_and_type(live, way, domain, first_type):
    site = leaks_of(live, way, domain)["sites"][0]
    assert (site["line"], site["domain"]) == (marked_line(PROGRAM, f"# {way.upper()}"), domain)
    assert [each["type"] for each in site["types"][:1]] == first_type


def test_objects_in_no_container_have_their_type_and_a_line_that_is_called_a_guess(live):
    site = leaks_of(live, "linked_list", "python")["sites"][0]
    assert (site["name"], site["types"][0]["type"], site["site_is_guess"]) == ("step", "tuple", True)


@pytest.mark.parametrize(
    ("library", "name"), [("libjemalloc.so.2", "jemalloc"), ("libtcmalloc_minimal.so.4", "tcmalloc")]
)
def test_another_malloc_is_refused_by_name_and_the_other_domains_work(live, library, name):
    target = live.start(PROGRAM, "wrapped_arrays", env=os.environ | {"LD_PRELOAD": library})
    report = live.record(target, "-d", 3, "--heap").finish().json("leaks")
    assert [each for each in report["warnings"] if "malloc is not followed" in each and name in each]
    assert [each["domain"] for each in report["sites"]] == ["numpy", "tensor"]
