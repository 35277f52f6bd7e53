import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tracer.target.process.memo import Memo

# Many of these share a place in the cache.
KEYS = st.lists(st.builds(lambda high, low: (high << 16) + low, st.integers(-2, 2), st.integers(-1, 2)), max_size=12)


@given(st.lists(st.tuples(KEYS, KEYS), max_size=8))
def test_a_memo_agrees_with_its_function_once_changed_keys_are_forgotten(rounds):
    memo, values = Memo(0), {}

    def function(key):
        return values.get(key, key)

    for number, (changed, asked) in enumerate(rounds, 1):
        values |= dict.fromkeys(changed, number)
        memo.forget(changed)
        assert memo.look_up(np.array(asked, np.int64), function).tolist() == list(map(function, asked))
