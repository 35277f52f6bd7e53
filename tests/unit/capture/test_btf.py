import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracer.capture.bpf import btf
from tracer.failures import Failure

INT, STRUCT, UNION, ENUM, TYPEDEF = 1, 4, 5, 6, 8


class Writer:
    """Writes BTF for nested dictionaries. A member whose name starts with "?" is an anonymous union."""

    def __init__(self):
        self.names, self.types = bytearray(1), []
        self.integer = self.add("long", INT, 0, 8, [64])
        self.add("colour", ENUM, 2, 4, [self.name("red"), 0, self.name("green"), 1])

    def name(self, text):
        self.names += text.encode() + b"\0"
        return len(self.names) - len(text) - 1 if text else 0

    def add(self, name, kind, count, size, rest=()):
        self.types.append(struct.pack(f"<{3 + len(rest)}I", self.name(name), kind << 24 | count, size, *rest))
        return len(self.types)

    def struct(self, name, members, kind=STRUCT):
        """Each member is 8 bytes after the one before, whatever its size."""
        words = []
        for at, (member, inner) in enumerate(members.items()):
            is_anonymous = member.startswith("?")
            type_id = self.struct("", inner, UNION if is_anonymous else STRUCT) if inner else self.integer
            type_id = type_id if is_anonymous else self.add(f"{member}_t", TYPEDEF, 0, type_id)
            words += [0 if is_anonymous else self.name(member), type_id, 64 * at]
        return self.add(name, kind, len(members), 8 * len(members), words)

    def bytes(self):
        types = b"".join(self.types)
        return (
            struct.pack("<HBBIIIII", 0xEB9F, 1, 0, 24, 0, len(types), len(types), len(self.names)) + types + self.names
        )


def kernel(paths):
    structs, writer = {}, Writer()
    for path in paths:
        members = structs
        for name in path.split("."):
            members = members.setdefault(name, {"padding": {}} if members is structs else {})
    for name, members in structs.items():
        writer.struct(name, members)
    return writer.bytes()


REQUIRED = list(btf._OFFSETS.values())


def test_members_are_found_through_typedefs_and_anonymous_unions():
    writer = Writer()
    writer.struct("outer", {"a": {}, "?1": {"b": {}, "c": {"d": {}, "e": {}}}})
    types = btf.Types(writer.bytes())
    found = [types.offset(f"outer.{path}") for path in ("a", "b", "c.d", "c.e", "d", "a.b")]
    assert found == [0, 8, 16, 24, None, None]
    assert (types.offset("missing.a"), types.size("outer")) == (None, 16)


def test_a_kernel_with_the_maple_trees_types_and_no_such_member_only_loses_that_feature():
    with_tree = btf.values_of(btf.Types(kernel([*REQUIRED, *btf._MAPLE_TREE])))
    without = btf.values_of(btf.Types(kernel([*REQUIRED, *btf._MAPLE_TREE[1:]])))
    assert (with_tree["NODE_PIVOTS"], without["NODE_PIVOTS"]) == (1, 0)
    assert tuple(without) == btf.KERNEL_VALUES


def test_a_missing_member_or_file_is_named(tmp_path):
    with pytest.raises(Failure, match=r"has no task_struct\.thread_pid"):
        btf.values_of(btf.Types(kernel(REQUIRED[1:])))
    with pytest.raises(Failure, match="CONFIG_DEBUG_INFO_BTF"):
        btf.kernel_values(str(tmp_path / "vmlinux"))


@given(st.data())
def test_damaged_types_give_values_or_a_message(tmp_path_factory, data):
    damaged, path = bytearray(kernel(REQUIRED)), tmp_path_factory.getbasetemp() / "vmlinux"
    for _ in range(3):
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    path.write_bytes(damaged[: data.draw(st.integers(0, 2 * len(damaged)))])
    try:
        assert tuple(btf.kernel_values(str(path))) == btf.KERNEL_VALUES
    except Failure as failure:
        assert "kernel" in failure.cause
