import os
import shutil
import sys

import pytest
from building import build_plugin, split_debug
from conftest import TARGET_PYTHON, need_program, other_python
from harness import TARGETS, Started, assert_in_order, marked_line, names, output_of, python_frames

PLUGIN = TARGETS / "plugin.cpp"


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    return build_plugin(tmp_path_factory.mktemp("plugin") / "libplugin.so")


def native_places(row):
    """Returns each native frame's library and address. Inlined calls are left out, as they repeat an address."""
    frames = [frame for frame in row["stack"] if frame["language"] == "native" and not frame["inlined"]]
    return [[os.path.basename(frame["library"]), frame["address"]] for frame in frames]


@pytest.mark.parametrize("workload", ["mlp", "convnet", "transformer"])
def test_frames_equal_gdbs_and_ops_equal_those_probed(live, workload, torch_folder, tmp_path):
    need_program("gdb")
    # The target gets a copy of libc10, or the kernel would take gdb's breakpoint for another test's uprobe.
    environment = dict(os.environ)
    if sys.executable == TARGET_PYTHON:
        environment["LD_PRELOAD"] = shutil.copy(torch_folder / "lib/libc10.so", tmp_path)
    target = live.start("steps.py", workload, env=environment)
    recording = live.record(target)
    target.ask("run_for_gdb 1")
    # The first step is unwound in user space. This pause lets its rules reach the kernel, which unwinds the second.
    output_of("stat", "-i", recording.trace.path)
    target.ask("run_for_gdb 1")
    rows = recording.stop().allocations("--native")
    probed, _ = live.trace(target, "run 1", "--ops")
    assert [row["ops"] for row in rows] == 2 * [row["ops"] for row in probed.allocations()]

    settings = ["debuginfod enabled off", "auto-load off", "debug-file-directory /none", "demangle-style none"]
    quiet = [f"-iex=set {each}" for each in settings]
    gdb = live.keep(Started(["gdb", "-batch", "-nx", *quiet, "-p", target.pid, "-x", TARGETS / "gdb_stacks.py"]))
    live.ready(gdb)
    target.tell("run_for_gdb 1")
    # gdb stops at the function's first instruction, and on arm64 the probe is a few further on.
    first = int(os.uname().machine == "aarch64")
    assert [native_places(row)[first:] for row in rows] == 2 * [stack[first:] for stack in gdb.answer()]
    assert not any(row["stack_cut"] for row in rows)


def test_no_stack_is_lost_while_a_tight_loop_is_learned(live):
    trace, _ = live.trace(live.start("steps.py", "mlp"), "run 150")
    rows = trace.allocations("--native")
    step = len(rows) // 150
    assert not any(trace.json("stat")["losses"].values())
    last_step = [native_places(row) for row in rows[-step:]]
    assert all(native_places(row) == last_step[at % step] for at, row in enumerate(rows))
    assert {"AddmmBackward0", "ReluBackward0"} < {row["node"] for row in trace.json("report", "-s", "node")["rows"]}


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_python_and_native_frames_interleave_in_call_order(live, bare, plugin, version):
    trace, _ = live.trace(bare(python=other_python(version)), f"through_native {plugin}")
    (row,) = trace.allocations()
    python = ["witness", "recurse", "recurse", "recurse", "called_back"]
    assert names(row)[-11:] == ["allocate", *python, "call_back", "outer", "through_native", "serve", "<module>"]
    (everything,) = trace.allocations("--native")
    assert_in_order(names(everything), "c10::ProfiledCPUMemoryReporter::New", "witness", "call_back", "Py_BytesMain")
    assert not everything["stack_cut"]


def test_realigned_and_inlined_frames_have_their_names_and_lines(live, bare, plugin):
    target = bare()
    recording = live.record(target)
    for _ in range(3):
        target.ask(f"plugin_work {plugin} 555")
        output_of("stat", "-i", recording.trace.path)
    rows = recording.stop().of_size(555)
    assert len(rows) == 3
    for row in rows:
        frames = [frame for frame in row["stack"] if frame.get("library") == str(plugin)]
        expected = ["plugin::Box::fill", "plugin::inner", "plugin::realigned", "plugin::untouched_pages", "work"]
        assert [frame["name"] for frame in frames] == expected
        assert [frame["line"] for frame in frames[:2]] == [marked_line(PLUGIN, m) for m in ("INLINED", "INLINING")]
        assert not row["stack_cut"]


def test_libraries_that_take_turns_at_one_address_keep_their_own_names(live, bare, tmp_path):
    first = build_plugin(tmp_path / "libfirst.so", "-DNAME=first")
    second = build_plugin(tmp_path / "libsecond.so", "-DNAME=other", "-fno-omit-frame-pointer")
    trace, addresses = live.trace(bare(), f"alternate_plugins {first} {second}")
    assert len({address >> 12 for address in addresses}) == 1
    for size, name in ((901, "plugin::first"), (902, "plugin::other")):
        rows = trace.of_size(size)
        assert len(rows) == 20
        assert all(name in names(row) and not row["stack_cut"] for row in rows)


def test_debug_files_are_used_during_the_recording_or_after_it(live, bare, plugin, tmp_path):
    library = shutil.copy(plugin, tmp_path / "libstripped.so")
    split_debug(library, tmp_path / "debug/any-name")
    (tmp_path / "wrong").mkdir()
    build_plugin(tmp_path / "wrong/libstripped.so", "-DNAME=wrong")
    target = bare()
    trace, _ = live.trace(target, f"plugin_work {library} 555")
    during, _ = live.trace(target, f"plugin_work {library} 555", "--debug-dir", tmp_path / "debug")
    os.remove(library)

    (plain,) = trace.of_size(555)
    assert any(name.startswith("libstripped.so+0x") for name in names(plain))
    (after,) = trace.of_size(555, "--debug-dir", tmp_path / "debug")
    assert_in_order(names(after), "plugin::Box::fill", "plugin::untouched_pages")
    assert after["stack"] == during.of_size(555)[0]["stack"]
    assert trace.of_size(555, "--debug-dir", tmp_path / "wrong")[0]["stack"] == plain["stack"]
    assert "build ID" in trace.text("report", "--debug-dir", tmp_path / "wrong")


def test_a_library_without_sections_or_rules_gives_offsets_and_one_warning(live, bare, tmp_path):
    library = build_plugin(tmp_path / "libbroken.so", "-Wl,--no-eh-frame-hdr")
    os.truncate(library, library.stat().st_size - 100)
    trace, _ = live.trace(bare(), f"plugin_work {library} 555")
    (row,) = trace.of_size(555)
    assert row["stack_cut"]
    assert any(name.startswith("libbroken.so+0x") for name in names(row))
    assert python_frames(row)[0][2] == "plugin_work"
    totals = trace.json("stat")
    assert totals["losses"]["cut_stacks"] == 1
    assert sum("libbroken" in warning for warning in totals["warnings"]) == 1


def test_no_native_leaves_python_frames_and_no_ops(live, bare):
    trace, _ = live.trace(bare(), "hold 1 555", "--no-native")
    (row,) = trace.allocations("--native")
    assert {frame["language"] for frame in row["stack"]} == {"python"}
    assert row["ops"] is None


@pytest.fixture(scope="module")
def callbacks(module_live):
    return module_live.start("callbacks.py", env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(module_live.folder)})


def test_hooks_and_custom_functions_sit_inside_the_engines_frames(live, callbacks):
    trace, _ = live.trace(callbacks, "custom")
    forward, backward, hooked = (names(trace.of_size(size, "--native")[0]) for size in (101, 102, 103))
    assert_in_order(forward, "forward", "THPFunction_apply", "apply", "custom")
    assert_in_order(backward, "backward", "torch::autograd::PyNode::apply", "_engine_run_backward", "custom")
    assert_in_order(hooked, "hook", "torch::autograd::Engine::evaluate_function", "_engine_run_backward", "custom")


def test_autograds_own_thread_is_charged_to_the_line_that_waits(live, callbacks):
    trace, _ = live.trace(callbacks, "on_autograds_thread")
    (row,) = [row for row in trace.allocations("--native") if row["node"] == "TanhBackward0"]
    assert row["tid"] != row["pid"]
    assert_in_order(names(row), "torch::autograd::Engine::thread_main", "start_thread", "_engine_run_backward")
    (site,) = [r for r in trace.json("report", "-s", "site,node")["rows"] if r["node"] == "TanhBackward0"]
    assert site["line"] == marked_line(TARGETS / "callbacks.py", "# WAITS")


def test_openmp_threads_unwind_to_their_start(live, callbacks):
    trace, _ = live.trace(callbacks, "parallel", "--cpu", "--memory", "-F", "999")
    rows = [
        row for row in trace.allocations("--native") + trace.events("sample", "--native") if row["tid"] != row["pid"]
    ]
    whole = [row for row in rows if not row["stack_cut"] and any("libgomp" in f["library"] for f in row["stack"])]
    assert len(whole) > 0.9 * len(rows) > 10


def test_compiled_code_is_named_with_the_line_of_its_op_and_the_line_that_called_it(live, callbacks):
    callbacks.ask("compiled")
    trace, _ = live.trace(callbacks, "compiled")
    (site,) = [row for row in trace.json("report", "-g")["rows"] if row["name"] == "fused"]
    assert (site["file"], site["bytes"]) == (str(TARGETS / "callbacks.py"), 4 * 12_345)
    assert site["source"].startswith("return ")
    assert [caller["name"] for caller in site["callers"]] == ["compiled"]
