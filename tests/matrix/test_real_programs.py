"""Real models, other allocators and other ways of linking, each used as its user would."""

import json
import os
import shutil
from pathlib import Path

import pytest
from building import tool
from conftest import TARGET_PYTHON
from harness import CASES, Started, marked_line, output_of

HERE = Path(__file__).parent
DISTILGPT2_TENSORS, DISTILGPT2_PARAMETERS = 76, 81_912_576


def shown(trace, *command):
    """Prints a report for the test's log, and returns it."""
    text = trace.text(*command)
    print(text)
    return text


def test_a_leak_in_text_generation_has_its_caller_and_holder_and_the_weights_are_named(live):
    target = live.start(HERE / "generate.py")
    trace = live.record(target, "--tensors", "--holders", "-d", 8).finish()
    shown(trace, "leaks")
    site = trace.json("leaks")["sites"][0]
    assert "/transformers/" in site["file"]
    assert site["caller"]["line"] == marked_line(HERE / "generate.py", "# GENERATE")
    assert site["holders"][0]["path"].startswith("__main__.answers[*]")
    # The weights are views of one mapped file, and each has its own bytes.
    shown(trace, "peak", "--sort", "category,name", "-n", 5)
    rows = trace.json("peak", "--sort", "category,name")["rows"]
    weights = [row["bytes"] for row in rows if row["category"] == "parameter" and "*" not in row["tensor"]]
    assert (len(weights), sum(weights)) == (DISTILGPT2_TENSORS, 4 * DISTILGPT2_PARAMETERS)
    assert "transformer.h.0.mlp" in shown(trace, "report", "--sort", "module,category", "-n", 60)
    shown(trace, "steps", "-n", 5)
    assert trace.json("steps")["loops"]


def test_a_leak_in_a_compiled_training_step_has_its_line_and_holder(live):
    trace = live.record(live.start(HERE / "compiled.py"), "--tensors", "--holders", "-d", 4).finish()
    shown(trace, "leaks")
    (site,) = trace.json("leaks")["sites"]
    assert (site["file"], site["source"]) == (str(HERE / "compiled.py"), "output = model(x)")
    assert site["holders"][0]["path"] == "__main__.kept[*]"
    shown(trace, "report", "--sort", "category,phase")
    rows = trace.json("report", "--sort", "category")["rows"]
    assert {"gradient", "parameter", "optimizer_state", "activation"} <= {row["category"] for row in rows}
    shown(trace, "steps", "-n", 5)
    assert {step["growth_bytes"] for step in trace.json("steps")["loops"][0]["steps"]} == {64 * 512 * 4}


@pytest.mark.parametrize("library", ["libjemalloc.so", "libtcmalloc.so"])
def test_a_leak_is_found_under_another_malloc(live, library):
    preload = str(Path(TARGET_PYTHON).parent.parent / "allocators/lib" / library)
    path = CASES / "loss_keeps_graph.py"
    target = live.start(path, 100, env=os.environ | {"LD_PRELOAD": preload})
    assert library in Path(f"/proc/{target.pid}/maps").read_text()
    trace = live.record(target, "--holders", "-d", 3).finish()
    assert "does not use glibc's malloc" in shown(trace, "leaks")
    (site,) = trace.json("leaks")["sites"]
    assert site["line"] == marked_line(path)
    assert site["holders"][0]["path"].startswith("__main__.total -> grad_fn")


def test_a_leak_in_a_cpp_program_with_no_python_has_its_line(live, torch_folder, tmp_path):
    link = [f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib", "-ltorch_cpu", "-lc10"]
    tool(
        "g++",
        "-std=c++20",
        "-O1",
        "-g",
        f"-I{torch_folder}/include",
        HERE / "server.cpp",
        "-o",
        tmp_path / "server",
        *link,
    )
    target = live.ready(live.keep(Started([tmp_path / "server"])))
    trace = live.record(target, "--tensors", "-d", 3).finish()
    shown(trace, "leaks")
    report = trace.json("leaks")
    (site,) = report["sites"]
    assert (site["name"], site["line"], site["ops"][0]) == (
        "handle",
        marked_line(HERE / "server.cpp", "// KEPT"),
        "aten::relu",
    )
    assert report["objects"][0]["name"] == "handle"
    assert len(json.loads(output_of("census", "-p", target.pid, "--json"))["storages"]) > site["live_blocks"]


def test_a_leak_is_found_with_a_stripped_libtorch(live, torch_folder, tmp_path):
    shutil.copytree(torch_folder, tmp_path / "torch", copy_function=os.symlink)
    for name in ("libc10.so", "libtorch_cpu.so", "libtorch_python.so", "libtorch.so", "libtorch_global_deps.so"):
        (tmp_path / "torch/lib" / name).unlink()
        tool("strip", "--strip-all", torch_folder / "lib" / name, "-o", tmp_path / "torch/lib" / name)
    path = CASES / "loss_keeps_graph.py"
    target = live.start(path, 100, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert f"{tmp_path}/torch/lib/libtorch_cpu.so" in Path(f"/proc/{target.pid}/maps").read_text()
    trace = live.record(target, "--tensors", "--holders", "-d", 3).finish()
    assert "libtorch_cpu is stripped" in shown(trace, "leaks")
    (site,) = trace.json("leaks")["sites"]
    assert (site["line"], site["ops"][0][:6]) == (marked_line(path), "aten::")
    assert site["holders"][0]["path"].startswith("__main__.total -> grad_fn")
