"""`explain` and the page lead with a GPU's out-of-memory error."""

from gpus import JOBS
from harness import marked_line
from pages import press

from tracer.reports.parts.text import size

SPIKE = JOBS / "cases/fails_after_a_spike.py"


def test_the_page_opens_at_the_failure_and_not_at_an_earlier_peak(gpu, show):
    trace = gpu.run(SPIKE).trace
    answer, line = trace.json("explain"), marked_line(SPIKE)
    first, (death,) = answer["findings"][0], answer["post_mortems"]
    assert (first["cause"], first["line"], first["time_ns"]) == ("out_of_memory", line, death["time_ns"])
    assert f":{marked_line(SPIKE, '# REFUSED')} in <module>" in first["evidence"][0]

    page = show(trace.path)
    assert page.inner_text("h1") == answer["summary"] and "ran out of memory on cuda:0" in answer["summary"]
    assert page.inner_text("#selection").startswith(f"{size(death['bytes'])} live at the failure")
    flame = page.inner_text("#flame")
    assert f":{line} in" in flame and f":{marked_line(SPIKE, '# SPIKE')} in" not in flame
    assert all(words in page.inner_text("#legend") for words in ("out of memory", "reserved by the allocator"))
    assert page.inner_text("#segments-title") == "Segments of cuda:0 at the failure"
    reserved, largest_free = size(death["reserved_bytes"]), size(death["largest_free_bytes"])
    assert all(words in page.inner_text("#segments-about") for words in (f"{reserved} is reserved", largest_free))
    assert page.locator(f"#segments i[title*=':{line} in']").count() >= page.locator("#segments div").count() - 1 > 0
    press(page, "Peak")
    assert page.inner_text("#selection b") == size(trace.json("peak")["bytes"]) != size(death["bytes"])
    press(page, "Failure")
    assert page.inner_text("#selection b") == size(death["bytes"])
