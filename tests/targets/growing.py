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
    """These take over 128 arenas, so their table moves at the first two calls. Its old place is then reused."""
    mimics.append([bytes(450) for _ in range(300_000)])
    mimics.append([bytes([1]) * 500 for _ in range(50_000)])


def mimic():
    """These words look like a tuple of a billion bytes, but for the count of references, which is an address."""
    mimics.append((ctypes.c_size_t * 8)(id(mimics), id(tuple), 1 << 27))


ctypes.CDLL(sys.argv[1])
tokenizer, recent = Tokenizer(), collections.deque((bytes(1000) for _ in range(5000)), 5000)
corpus = [f"{number:01000}" for number in range(30_000)]
lookup = {f"{number:0100}": (bytes(200), 0.5 + number) for number in range(20_000)}
by_user, document, mimics = [[] for _ in range(7)], ElementTree.Element("table"), []

serve(
    {
        "sizes": lambda: {"__main__.corpus": deep_size(corpus), "__main__.lookup": deep_size(lookup)},
        "enlarge": lambda count: corpus.extend([corpus[0]] * count),
        "spread": spread,
        "branch": branch,
        "mimic": mimic,
        "multiply": multiply,
        "grow": lambda: threading.Thread(target=grow, daemon=True).start(),
    }
)
