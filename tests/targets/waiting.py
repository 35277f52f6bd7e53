"""Has a thread in each kind of wait, and tells their stacks as Python itself sees them. It needs no PyTorch."""

import os
import select
import sys
import threading
import time
import traceback

from protocol import serve

never, (silent, _) = threading.Event(), os.pipe()


def nested(depth):
    yield from nested(depth - 1) if depth else [time.sleep(10**6)]


def spin():
    while True:
        pass


WAITS = {
    "sleep": lambda: sorted([1], key=lambda _: list(nested(3))),
    "lock": never.wait,
    "io": lambda: os.read(silent, 1),
    "select": lambda: select.select([silent], [], []),
}
threads = {name: threading.Thread(target=wait, daemon=True) for name, wait in WAITS.items()}
for thread in threads.values():
    thread.start()


def witness():
    time.sleep(0.2)
    frames = sys._current_frames()
    return {
        name: [
            each.native_id,
            [[f.filename, f.lineno, f.name] for f in traceback.extract_stack(frames[each.ident])][::-1],
        ]
        for name, each in threads.items()
    }


def contend():
    """Starts a thread that keeps the GIL, and one that wants it."""
    sys.setswitchinterval(1000)
    holder = threading.Timer(0.5, spin)
    waiter = threading.Timer(0.7, spin)
    holder.start()
    waiter.start()
    return [holder.native_id, waiter.native_id]


serve(globals())
