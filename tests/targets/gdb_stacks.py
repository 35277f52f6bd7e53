"""Run by gdb: prints the native stack at each allocation, as [library, address] pairs, innermost first."""

import functools
import json
import os

import gdb

with open(f"/proc/{gdb.selected_inferior().pid}/maps") as maps:
    rows = [line.split() for line in maps if " /" in line]
spans = [(*(int(bound, 16) for bound in row[0].split("-")), row[5]) for row in rows]


@functools.cache
def place(pc):
    path = next(path for start, end, path in spans if start <= pc < end)
    lowest = min(start for start, _, other in spans if other == path)
    with open(path, "rb") as file:
        is_fixed = file.read(18)[16] == 2  # e_type is ET_EXEC.
    return [os.path.basename(path), pc - (0 if is_fixed else lowest)]


gdb.execute("set backtrace past-main on")
gdb.execute("set backtrace past-entry on")
size = "$x2" if os.uname().machine == "aarch64" else "$rdx"
gdb.execute(f"break *'_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm' if {size} != 0")
gdb.execute("break getppid")
print("READY", flush=True)
stacks = []
while True:
    gdb.execute("continue", to_string=True)
    frame, stack = gdb.newest_frame(), []
    if "getppid" in frame.name():
        break
    while frame:
        if frame.type() == gdb.NORMAL_FRAME:
            # A caller's pc is a return address, and the byte before it is in the call.
            stack.append(place(frame.pc() - 1 if stack else frame.pc()))
        frame = frame.older()
    stacks.append(stack)
print("ANSWER", json.dumps(stacks), flush=True)
