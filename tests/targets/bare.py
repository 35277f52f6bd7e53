"""Drives libc10's allocator through ctypes, which releases the GIL as ops do. Runs on any Python."""

import asyncio
import collections
import ctypes
import functools
import gc
import os
import signal
import struct
import subprocess
import sys
import threading
import time
import zlib

from protocol import serve

shim = ctypes.CDLL(sys.argv[1])
shim.allocate.restype = ctypes.c_void_p
shim.allocate.argtypes = [ctypes.c_size_t]
shim.release.argtypes = [ctypes.c_void_p]
shim.report.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int]
shim.report_failure.argtypes = [ctypes.c_int64, ctypes.c_int, ctypes.c_int]
allocate, release, churn = shim.allocate, shim.release, shim.churn
report, report_failure = shim.report, shim.report_failure
witnessed, owners = {}, []
SYS_CLONE3 = 435  # On every architecture.


def own_stack():
    frames, frame = [], sys._getframe(1)
    while frame:
        frames.append([frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name])
        frame = frame.f_back
    return frames


def witness():
    """Allocates a size that nothing else has, and notes Python's own view of the stack."""
    size = 1000 + len(witnessed)
    witnessed[size], block = own_stack(), allocate(size)
    release(block)


class Owner:
    def __init__(self, size, in_a_cycle=False):
        self.block, self.cycle = allocate(size), self if in_a_cycle else None

    def __del__(self):
        release(self.block)


def own(*sizes):
    owners.extend(map(Owner, sizes))


def disown():
    owners.clear()


def drop_with_and_without_cycles():
    for size in (5001, 5002) * 3:
        Owner(size, in_a_cycle=size == 5002)
    gc.collect()


def in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments)
    thread.start()
    thread.join()
    return thread.native_id


class Größe:
    def __init__(self):
        witness()

    @property
    def 値(self):
        return witness()


def generator():
    yield witness()
    yield witness()


async def coroutine():
    await asyncio.sleep(0)
    witness()


def recurse(depth):
    return recurse(depth - 1) if depth else witness()


def varied_stacks():
    # Often enough for the interpreter to specialise the calls.
    for _ in range(70):
        Größe().値  # noqa: B018
    list(generator())
    [witness() for _ in range(2)]
    sorted(
        [1],
        key=lambda _: witness(),
    )
    asyncio.run(coroutine())
    in_thread(recurse, 40)
    try:
        raise ValueError
    except ValueError:
        witness()
    exec(compile("x = 1\n" * 9000 + "witness()", "/long/" + "é" * 300 + ".py", "exec"))
    return witnessed


def short_lived_code():
    addresses = set()
    for number in range(200):
        scope = {"witness": witness}
        exec(compile("\n" * (number % 3) + f"def f{number}(): witness()", f"<made {number}>", "exec"), scope)
        addresses.add(id(scope[f"f{number}"].__code__))
        scope.pop(f"f{number}")()
        gc.collect()
    return {"witnessed": witnessed, "addresses": len(addresses)}


def too_deep():
    recurse(600)
    return witnessed


def release_elsewhere(block):
    return in_thread(release, block)


def hold(count, size):
    return [allocate(size) for _ in range(count)]


def hold_then_release(count, size):
    for block in hold(count, size):
        release(block)


def make_older_tensor():
    shim.make_tensor(ctypes.c_size_t(4096), 0, 0)


def leak(seconds):
    for _ in range(seconds * 100):
        allocate(100_000)  # LEAK
        time.sleep(0.01)


def four_sites(rounds):
    """Returns the clock's time at the start of each round, and at the end of the last."""
    times = []
    for _ in range(rounds):
        times.append(time.monotonic_ns())
        churn(100, 3000)
        churn(4000, 400)
        churn(50_000, 30)
        churn(1_000_000, 2)
    return [*times, time.monotonic_ns()]


def busy_queue(seconds):
    """Allocates too fast for any budget. Each block of the queue is freed, but long after its window has closed."""
    queue, end = collections.deque(), time.monotonic() + seconds
    while time.monotonic() < end:
        churn(64, 500)
        queue.append((time.monotonic(), allocate(20_000)))
        while queue[0][0] < time.monotonic() - 0.7:
            release(queue.popleft()[1])


def fail_while_busy(times):
    for _ in range(times):
        end = time.monotonic() + 0.1
        while time.monotonic() < end:
            churn(64, 500)
        report_failure(1 << 30, 1, 0)


def fill_memory(mebibytes):
    for _ in range(mebibytes):
        ctypes.memset(allocate(1 << 20), 1, 1 << 20)  # FILL
        time.sleep(0.002)


def side_by_side(threads, rounds):
    """Each thread has a size of its own."""
    start = threading.Barrier(threads)
    workers = [threading.Thread(target=lambda n=n: (start.wait(), churn(7000 + n, rounds))) for n in range(threads)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return [worker.native_id for worker in workers]


def checksum(rounds):
    """Returns a CRC of what every block held, which a probe that disturbed a register would change."""
    total = 0
    for size in range(1, rounds):
        block = allocate(size)
        ctypes.memset(block, size % 251, size)
        total = zlib.crc32(ctypes.string_at(block, size), total)
        release(block)
    return total


def fork_storm(count):
    """Gives each child's PID and exit status. Some live a moment, and most do not."""
    pids = []
    for number in range(count):
        if not (pid := os.fork()):
            time.sleep(0.5 if number % 20 == 0 else 0)
            os._exit(checksum(50) % 100)
        pids.append(pid)
    return [[pid, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])] for pid in pids]


def fork_as(pid, size):
    """Forks a child with the PID that is asked for. clone3 names it, so no other process can take it first."""
    wanted = ctypes.c_int(pid)
    arguments = struct.pack("10Q", 0, 0, 0, 0, signal.SIGCHLD, 0, 0, 0, ctypes.addressof(wanted), 1)
    child = ctypes.PyDLL(None).syscall(SYS_CLONE3, arguments, ctypes.c_size_t(len(arguments)))
    if not child:
        allocate_for_a_second(size)
    wait_for(child)
    return child


def recurse_through_native(depth):
    sys.setrecursionlimit(100_000)
    return functools.reduce(lambda _, __: recurse_through_native(depth - 1) if depth > 1 else witness(), [0, 0])


def crowd(threads, rounds):
    """Runs threads, each with its own size and depth, on one core with a real-time process that preempts them."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    nag = "import os, time\nos.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))\nwhile 1: time.sleep(2e-5)"
    nagger = subprocess.Popen([sys.executable, "-c", nag])
    start = threading.Barrier(threads)

    def descend(depth, size):
        return descend(depth - 1, size) if depth else churn(size, rounds)

    def work(number):
        start.wait()
        descend(60 + number, 5000 + number)

    workers = [threading.Thread(target=work, args=(number,)) for number in range(threads)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    nagger.kill()
    nagger.wait()
    return [worker.native_id for worker in workers]


def fork(size):
    """The child allocates every 10 ms, for a second or until it is killed."""
    if not (pid := os.fork()):
        allocate_for_a_second(size)
    return pid


def allocate_for_a_second(size):
    for _ in range(100 * int(os.environ.get("TENSORSNOOP_TEST_SLOWDOWN", 1))):
        release(allocate(size))
        time.sleep(0.01)
    os._exit(7)


def wait_for(pid):
    return os.waitpid(pid, 0)[1]


children = []


def spawn():
    command = [sys.executable, *sys.argv]
    children.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
    children[-1].stdout.readline()
    return children[-1].pid


def ask_child(*words):
    print(*words, file=children[-1].stdin, flush=True)
    return children[-1].stdout.readline()


def become_anew():
    os.execv(sys.executable, [sys.executable, *sys.argv])


def allocate_and_die(size):
    def last_words():
        allocate(size)
        os.kill(os.getpid(), 9)

    last_words()


def plugin_work(path, size, unload=0):
    plugin = ctypes.CDLL(path)
    plugin.work(allocate, ctypes.c_size_t(size))
    address = ctypes.cast(plugin.work, ctypes.c_void_p).value
    if unload:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(plugin._handle))
    return address


def alternate_plugins(first, second):
    return [plugin_work(path, size, unload=1) for _ in range(20) for path, size in ((first, 901), (second, 902))]


def through_native(path):
    def called_back():
        recurse(2)

    def outer():
        ctypes.CDLL(path).call_back(ctypes.CFUNCTYPE(None)(called_back))

    outer()


def spin(milliseconds):
    end = time.thread_time() + milliseconds / 1000
    while time.thread_time() < end:
        sum(range(1000))


def busy(path):
    """Spins in the main thread, in another thread and in the vDSO. Returns the CPU seconds of the last."""
    spin(600)
    time.sleep(0.5)
    in_thread(spin, 300)
    began = time.thread_time()
    ctypes.CDLL(path).read_clock(ctypes.c_long(300))
    return time.thread_time() - began


def busy_in_new_code():
    """Spins in 60 short-lived pairs of functions. Each pair has its own number in its names and its file."""
    for number in range(60):
        scope = {"spin": spin}
        source = f"def inner{number}(): spin(10)\ndef outer{number}(): inner{number}()"
        exec(compile(source, f"<made {number}>", "exec"), scope)
        scope[f"outer{number}"]()
        scope.clear()


serve(globals())
