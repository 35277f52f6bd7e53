"""Which lines of a source file are a decorator's plumbing."""

from hypothesis import given
from hypothesis import strategies as st

from tracer.target.process.wrappers import wrapper_lines

SOURCE = b"""
def decorator(function, cache):
    original = function.forward

    def wrapper(self, *args, **kwargs):
        with timer():
            output = function(self, *args, **kwargs)  # HIDDEN
        cache[args] = function(*args, **kwargs)
        cache.append(function(*args, **kwargs))
        function(self.x * 2, *args, **kwargs)
        output = function(*args, **kwargs) + 1
        torch.zeros(*args, **kwargs)
        zeros(*args, **kwargs)
        return original(  # HIDDEN
            self, *args, **kwargs  # HIDDEN
        )  # HIDDEN

    @functools.wraps(function)
    async def fixed(x):
        return await function(x)  # HIDDEN

    def step(batch):
        return function(**batch)

def train(model, *args, **kwargs):
    return model(*args, **kwargs)

class Timed:
    def __call__(self, *args):
        return self.function(*args)  # HIDDEN

    def forward(self, *args):
        return self.encoder(*args)
"""


def test_only_calls_that_hand_the_arguments_to_the_wrapped_function_are_plumbing():
    assert wrapper_lines(SOURCE) == {at for at, line in enumerate(SOURCE.splitlines(), 1) if b"HIDDEN" in line}


@given(st.integers(0, len(SOURCE)), st.integers(0, 40), st.binary(max_size=4))
def test_a_damaged_file_gives_lines_that_it_has_or_none(at, removed, inserted):
    source = SOURCE[:at] + inserted + SOURCE[at + removed :]
    assert all(0 < line <= len(source.splitlines()) for line in wrapper_lines(source))


def test_a_file_that_nests_too_deeply_has_none():
    assert wrapper_lines(b"x = " + b"-" * 100_000 + b"1") == wrapper_lines(b"(" * 100_000) == frozenset()
