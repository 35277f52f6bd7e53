"""Holds containers of known sizes, and adds to some of them. Its argument is a library that links libc10."""

import collections
import ctypes
import sys
import threading
import time
from xml.etree import ElementTree

from protocol import serve


class Tokenizer:
    def __init__(self):
        self.memo = {}


def deep_size(value):
    items = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return sys.getsizeof(value) + sum(map(deep_size, items))


def grow():
    """The rate is kept by the clock, however busy the machine is."""
    began = time.monotonic()
    while not time.sleep(0.01):
        while len(tokenizer.memo) < 2000 * (time.monotonic() - began):
            tokenizer.memo[f"{len(tokenizer.memo):0200}"] = (bytes(300), bytes(400))
            recent.append(bytes(1000))


def spread():
    for number in range(21_000):
        by_user[number % 7].append(bytes(1000))


def branch():
    for _ in range(50_000):
        ElementTree.SubElement(document, "row")


def multiply():
    """Fills over 128 of pymalloc's arenas, so that the first two calls move their table and reuse its old place."""
    mimics.append([bytes(450) for _ in range(300_000)])
    mimics.append([bytes([1]) * 500 for _ in range(50_000)])


def mimic():
    """Keeps words that look like a tuple of a billion bytes, except that their reference count is an address."""
    mimics.append((ctypes.c_size_t * 8)(id(mimics), id(tuple), 1 << 27))


def train():
    """Keeps a model in a local variable. Its layer is in a variable too, but only until `leave_layer` is set."""

    def forward(layer):
        has_arrived.wait()
        leave_layer.wait()

    model = {"layer": [bytes(1000) for _ in range(5000)], "history": []}
    forward(model["layer"])
    model["history"] += [bytes(1000) for _ in range(500)]
    has_arrived.wait()
    threading.Event().wait()


def enter():
    threading.Thread(target=train, daemon=True).start()
    has_arrived.wait()


def leave():
    leave_layer.set()
    has_arrived.wait()


ctypes.CDLL(sys.argv[1])
tokenizer, recent = Tokenizer(), collections.deque((bytes(1000) for _ in range(5000)), 5000)
corpus = [f"{number:01000}" for number in range(30_000)]
lookup = {f"{number:0100}": (bytes(200), 0.5 + number) for number in range(20_000)}
by_user, document, mimics = [[] for _ in range(7)], ElementTree.Element("table"), []
has_arrived, leave_layer = threading.Barrier(2), threading.Event()

serve(
    {
        "sizes": lambda: {"__main__.corpus": deep_size(corpus), "__main__.lookup": deep_size(lookup)},
        "enlarge": lambda count: corpus.extend([corpus[0]] * count),
        "spread": spread,
        "branch": branch,
        "enter": enter,
        "leave": leave,
        "mimic": mimic,
        "multiply": multiply,
        "grow": lambda: threading.Thread(target=grow, daemon=True).start(),
    }
)
