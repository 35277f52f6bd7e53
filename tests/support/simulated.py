"""Simulates programs as lists of (seconds at allocation, seconds at free or None, bytes, line), and judges them.

A block from before time 0 is one whose allocation the recording did not see.
"""

import itertools
import math

import numpy as np
from jobs import MS, Block, Job, answer, rows

KIB, MIB = 1 << 10, 1 << 20
SECONDS = 15


def times(chance, mean_gap, start=0.0, regular=False):
    """Returns moments from `start` to the end of the recording: evenly spaced, or else a Poisson process."""
    gaps = itertools.repeat(mean_gap) if regular else iter(lambda: chance.expovariate(1 / mean_gap), None)
    moments = itertools.accumulate(gaps, initial=start + chance.random() * mean_gap)
    return list(itertools.takewhile(lambda time: time < SECONDS, moments))


def loop(chance, step=None, line=4):
    """Each step makes four activations, and frees them in the reverse order."""
    step = step or chance.uniform(0.03, 0.3)
    starts = times(chance, step, -step, regular=True)
    return [(t + step * n / 10, t + step * (0.9 - n / 10), 4 * MIB, line) for t in starts for n in range(4)]


def rounds(chance, lengths, every, size, line=1, kept_share=0.0):
    """Blocks pile up during each round and are freed at its end, except for `kept_share` of them."""
    ends = list(itertools.takewhile(lambda time: time < 3 * SECONDS, itertools.accumulate(lengths, initial=-SECONDS)))
    ends = np.add(ends, chance.random() * 5)
    made = times(chance, every, -10, regular=True)
    return [(t, None if chance.random() < kept_share else ends[np.searchsorted(ends, t)], size, line) for t in made]


def cache(chance, entries, gap, size, evict="oldest", line=1, per_step=1):
    """Simulates a cache that was full at the start. `size` draws the size of an entry."""
    held = [[-1.0, None, size(), line] for _ in range(entries)]
    blocks = list(held)
    for start in times(chance, gap, regular=True):
        for time in (start + gap * n / (2 * per_step) for n in range(per_step)):
            held.append([time, None, size(), line])
            blocks.append(held[-1])
            held.pop(0 if evict == "oldest" else chance.randrange(entries))[1] = time + 1e-5
    return blocks


def queue(chance, load, gap, size, line=1):
    """One consumer takes from a queue whose items come at random."""
    blocks, done = [], -math.inf
    for time in times(chance, gap, -30):
        done = max(done, time) + chance.expovariate(1 / (gap * load))
        blocks.append((time, done, size(), line))
    return blocks


def kept(moments, size, line=2):
    return [(time, None, size() if callable(size) else size, line) for time in moments]


def write(path, lifetimes, knows_sizes=True, collected=(), **options):
    """Writes a trace that has no census. The cyclic collector frees the blocks of the `collected` lines."""
    lifetimes = [each for each in lifetimes if each[0] < SECONDS and (each[1] is None or each[1] > 0)]
    blocks = [Block(1000 * born, died and 1000 * died, size, line - 1) for born, died, size, line in lifetimes]
    job = Job([each for each in blocks if each.born > 0], length=1000 * SECONDS, chunk=1000, **options)
    ended = sorted((each for each in blocks if each.died and each.died <= job.length), key=lambda each: each.died)
    older, garbage = [each for each in ended if each.born <= 0], [each for each in ended if each.site + 1 in collected]
    for name, own in (("older_frees", older), ("collected_frees", garbage)):
        job.tables[name] = rows(name, time_ns=[job.start_ns + round(each.died * MS) for each in own], process=1)
    if knows_sizes:
        job.tables["older_frees"]["bytes"] = [each.size for each in older]
    return job.write(path)


def judged(path, lifetimes, *arguments, **options):
    return answer("leaks", [write(path, lifetimes, **options)], *arguments)


def rate_of(lifetimes):
    return sum(size for born, died, size, _ in lifetimes if born > 0 and died is None) / SECONDS
