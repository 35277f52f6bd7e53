"""What only reads memory works for a user on their own processes, and in a sandbox that has no BPF."""

import json
import os
import shlex
import shutil
import sys

import pytest
from conftest import need_program
from harness import AS_NOBODY, BECOME_NOBODY, COMMAND, TARGETS, Started, assert_refused, children_of, run

NOBODYS = [*AS_NOBODY, *COMMAND]
FAMILY = [sys.executable, TARGETS / "family.py", 5]


def json_of(*arguments):
    return json.loads(run(*arguments, "--json", command=NOBODYS).stdout)


def abilities(report):
    return {each["commands"]: each["blocked_by"] for each in report["abilities"]}


@pytest.fixture(scope="module")
def own(module_live):
    return module_live.ready(module_live.keep(Started([*AS_NOBODY, *FAMILY])))


def test_census_why_and_tls_give_a_user_what_they_give_root(own):
    for command, key in (("census", "storages"), ("why", "holders"), ("tls", "libraries")):
        assert json_of(command, "-p", own.pid)[key] == json.loads(run(command, "-p", own.pid, "--json").stdout)[key]
    assert [(each["path"], each["bytes"]) for each in json_of("why", "-p", own.pid)["holders"]] == [
        ("__main__.weights", 5 << 20)
    ]


def test_doctor_lists_what_a_user_can_do(own):
    found = abilities(json_of("doctor", "-p", own.pid))
    assert (found["census, why, tls -p"], found["record, top, agent"]) == ([], ["root"])


def test_another_users_process_is_refused_with_the_line_to_run(live, bare):
    pid = bare().pid
    refused = run("census", "-p", pid, command=NOBODYS)
    assert_refused(refused, "belongs to root", f"sudo {COMMAND[0]} census -p {pid}")


def copy_libraries(folder, torch_folder, c10_shim):
    for library in (torch_folder / "lib/libc10.so", c10_shim):
        shutil.copy(library, folder)


def bare_with_libraries_in(folder):
    return ["env", f"LD_PRELOAD={folder}/libc10.so", sys.executable, TARGETS / "bare.py", f"{folder}/libshim.so"]


def test_a_library_that_was_replaced_is_not_taken_for_the_one_in_use(live, open_folder, torch_folder, c10_shim):
    copy_libraries(open_folder, torch_folder, c10_shim)
    command = bare_with_libraries_in(open_folder)
    target = live.ready(live.keep(Started([*AS_NOBODY, *command])))
    (open_folder / "libc10.so").unlink()
    shutil.copy(c10_shim, open_folder / "libc10.so")
    assert_refused(run("census", "-p", target.pid, command=NOBODYS), "libc10.so", "replaced", "sudo")


def test_a_users_fuse_mount_is_named_when_it_refuses_root(live, open_folder, torch_folder, c10_shim):
    need_program("bindfs")
    (mount := open_folder / "mount").mkdir()
    (files := open_folder / "files").mkdir()
    copy_libraries(files, torch_folder, c10_shim)
    command = bare_with_libraries_in(mount)
    mounting = [*BECOME_NOBODY, "--inh-caps=+sys_admin,+dac_override", "--ambient-caps=+sys_admin,+dac_override"]
    mounting += ["bindfs", "--no-allow-other", files, mount]
    script = f"{shlex.join(map(str, mounting))} && exec {shlex.join(map(str, [*AS_NOBODY, *command]))}"
    namespaces = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
    container = live.ready(live.keep(Started([*namespaces, "sh", "-c", script])))
    container.ask("make_older_tensor")
    (pid,) = children_of(container.pid)
    for arguments in (["census"], ["record", "-o", open_folder / "trace"]):
        assert_refused(run(*arguments, "-p", pid), "FUSE", "admits only nobody", "allow_other")
    assert abilities(json.loads(run("doctor", "-p", pid, "--json").stdout))["record, top, agent"] == ["files"]
    assert json_of("census", "-p", pid, "--no-follow")["bytes"] == 4096


def test_under_gvisor_memory_is_read_without_making_it_resident_and_recording_is_refused(live, tmp_path):
    need_program("runsc")
    runsc = ["runsc", f"--root={tmp_path}", "--network=none", "--ignore-cgroups", "do"]
    environment = os.environ | {"TENSORSNOOP_CACHE_DIR": "/tmp/cache"}
    sandbox = live.ready(live.keep(Started([*runsc, sys.executable, TARGETS / "in_namespace.py"], env=environment)))
    pid = sandbox.ask(f"start {' '.join(map(str, FAMILY))}")
    assert sandbox.ask(f"read {pid}") == "READY\n"
    for request in ("reserve 512", "fork 2"):
        sandbox.ask(f"tell {pid} {request}")
        sandbox.ask(f"read {pid}")

    def inside(*words):
        return sandbox.ask(f"output {' '.join(map(str, words))}")

    def resident_pages():
        return int(inside("cat", f"/proc/{pid}/statm").split()[1])

    before = resident_pages()
    holders = json.loads(inside(*COMMAND, "why", "-p", pid, "--json"))["holders"]
    assert [(each["path"], each["bytes"]) for each in holders] == [
        ("__main__.weights", 5 << 20),
        ("__main__.batch", 2 << 20),
    ]
    assert json.loads(inside(*COMMAND, "census", "-p", pid, "--json"))["bytes"] == 7 << 20
    assert resident_pages() < 1.05 * before
    assert "libc10.so" in inside(*COMMAND, "tls", "-p", pid)
    assert "`census`, `why` and `tls` need neither" in inside(*COMMAND, "record", "-p", pid, "-o", "/tmp/trace")
    assert abilities(json.loads(inside(*COMMAND, "doctor", "--json")))["census, why, tls -p"] == []
