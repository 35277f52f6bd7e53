"""`tls` on a process and on files. The oracles are readelf and the dynamic loader."""

import json
import re
import subprocess
import sys

from building import build_plugin, tool
from harness import assert_refused, output_of, run


def by_readelf(path):
    segment = re.search(r"^ +TLS +(?:\S+ +){3}(\S+) +(\S+)", tool("readelf", "-lW", path), re.MULTILINE)
    rows = (line.split() for line in tool("readelf", "-sW", path).splitlines() if " TLS " in line)
    variables = {(row[7].partition("@")[0], int(row[2], 0)) for row in rows if row[6] != "UND" and row[2] != "0"}
    sizes = [int(size, 16) for size in segment.groups()] if segment else [0, 0]
    return [*sizes, variables, "STATIC_TLS" in tool("readelf", "-dW", path)]


def test_a_process_agrees_with_readelf_and_is_the_same_while_traced(live):
    target = live.start("steps.py", "errors")
    before = json.loads(output_of("tls", "-p", target.pid, "--json"))
    for library in before["libraries"]:
        variables = {(variable["symbol"], variable["bytes"]) for variable in library["variables"]}
        ours = [library["initialized_bytes"], library["bytes"], variables, library["static_flag"]]
        assert ours == by_readelf(library["path"]), library["path"]
    sizes = [library["bytes"] for library in before["libraries"]]
    assert sizes == sorted(sizes, reverse=True)
    early = {library["path"].rpartition("/")[2]: library["loaded_at_startup"] for library in before["libraries"]}
    assert (early["libc.so.6"], early["libc10.so"]) == (True, False)

    live.record(target, "--ops", "--cpu")
    target.ask("run 1")
    assert json.loads(output_of("tls", "-p", target.pid, "--json")) == before


def test_the_library_that_the_loader_refuses_is_the_one_that_needs_static_tls(tmp_path):
    static = build_plugin(tmp_path / "static.so", "-ftls-model=initial-exec")
    dynamic = build_plugin(tmp_path / "dynamic.so")
    for path in (static, dynamic):
        loading = subprocess.run([sys.executable, "-c", f"import ctypes; ctypes.CDLL('{path}')"], capture_output=True)
        (library,) = json.loads(output_of("tls", path, "--json"))["libraries"]
        is_refused = b"cannot allocate memory in static TLS block" in loading.stderr
        assert library["static"] == is_refused == (path == static)
        assert [(each["name"], each["bytes"]) for each in library["variables"]] == [("scratch", 3000), ("counter", 8)]
    assert "LD_PRELOAD" in output_of("tls", static)
    assert_refused(run("tls", __file__), "not a 64-bit")
