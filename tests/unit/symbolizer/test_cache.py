"""Each file in the cache has a checksum of its name and its content."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from symbolizer import cache


@given(st.binary(max_size=50), st.data())
def test_a_damaged_file_in_the_cache_is_not_used(tmp_path_factory, content, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORSNOOP_CACHE_DIR", str(folder := tmp_path_factory.getbasetemp() / "checksums"))
        cache.save("facts", content)
        assert cache.load("facts") == content
        saved = (folder / "facts").read_bytes()
        (folder / "facts").rename(folder / "others")
        assert cache.load("others") is None
        at = data.draw(st.integers(0, len(saved) - 1))
        for damaged in (saved[:at], saved[:at] + bytes([saved[at] ^ 1]) + saved[at + 1 :]):
            (folder / "facts").write_bytes(damaged)
            assert cache.load("facts") is None
