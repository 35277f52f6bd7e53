import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from symbolizer.roots import found_under


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    """The host and the container each have a file at the same absolute path."""
    host = tmp_path_factory.mktemp("host")
    root = host / "root"
    (inner := root / host.relative_to("/")).mkdir(parents=True)
    (host / "file").write_text("host")
    for folder in (root, inner):
        (folder / "file").write_text("container")
    (root / "lib").mkdir()
    links = {"absolute": host, "up": "../..", "loop": "loop", "lib/relative": "../file", "self": "/proc/self/root"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    descriptor = os.open(root, os.O_PATH)
    yield descriptor
    os.close(descriptor)


def read(root, path):
    with found_under(root, path) as found, open(found) as file:
        return file.read()


@pytest.mark.parametrize("path", ["/absolute/file", "up/file", "../file", "lib/relative", "lib/./../../lib//relative"])
def test_links_and_dots_stay_inside(container, path):
    assert read(container, path) == "container"


@given(st.lists(st.sampled_from(["absolute", "up", "loop", "lib", "relative", "self", "..", ".", "", "root", "\0"])))
def test_no_path_reaches_the_host_or_leaves_a_descriptor_open(container, names):
    before = len(os.listdir("/proc/self/fd"))
    try:
        assert read(container, "/".join([*names, "file"])) == "container"
    except OSError as error:
        assert error.errno
    assert len(os.listdir("/proc/self/fd")) == before
