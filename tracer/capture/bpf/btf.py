"""Finds offsets in the running kernel's structs, from its BTF, through the libbpf that bcc links."""

import ctypes
import struct
from typing import Any

from tracer.failures import Failure
from tracer.target.arch import host

_KIND_STRUCT, _KIND_UNION = 4, 5
_OFFSETS = {
    "TASK_THREAD_PID": "task_struct.thread_pid",
    "TASK_GROUP_LEADER": "task_struct.group_leader",
    "TASK_SIGNAL": "task_struct.signal",
    "TASK_MM": "task_struct.mm",
    "TASK_THREAD_POINTER": f"task_struct.{host.THREAD_POINTER_FIELD}",
    "PID_LEVEL": "pid.level",
    "PID_NUMBERS": "pid.numbers",
    "UPID_NR": "upid.nr",
    "UPID_NS": "upid.ns",
    "NAMESPACE_INODE": "pid_namespace.ns.inum",
    "SIGNAL_LIVE": "signal_struct.live",
    "SIGNAL_EXIT_CODE": "signal_struct.group_exit_code",
    "SIGNAL_OOM_MM": "signal_struct.oom_mm",
    "MM_START_STACK": "mm_struct.start_stack",
    "MAPPING_START": "vm_area_struct.vm_start",
    "MAPPING_FILE": "vm_area_struct.vm_file",
    "FILE_INODE": "file.f_inode",
    "FILESYSTEM_DEVICE": "super_block.s_dev",
    "INODE_NUMBER": "inode.i_ino",
    "INODE_FILESYSTEM": "inode.i_sb",
}
_MAPLE_TREE = {
    "MM_TREE_ROOT": "mm_struct.mm_mt.ma_root",
    "NODE_PIVOT": "maple_range_64.pivot",
    "NODE_SLOT": "maple_range_64.slot",
    "WIDE_NODE_SLOT": "maple_arange_64.slot",
}


class _Types:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._handle = ctypes.c_void_p(self._function("btf__load_vmlinux_btf", ctypes.c_void_p)())
        # Before libbpf 1.0 an error came back as a negative pointer.
        if not self._handle or ctypes.c_long(self._handle.value or 0).value < 0:
            raise Failure(
                "this kernel does not describe its types in /sys/kernel/btf/vmlinux",
                "Use a kernel built with CONFIG_DEBUG_INFO_BTF, as distributions' are, and mount /sys.",
            )

    def _function(self, name: str, result: Any) -> Any:
        function = self._library[name]
        function.restype = result
        return function

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        return self._function(name, result)(self._handle, *arguments)

    def named(self, name: str) -> int:
        return int(self.call("btf__find_by_name_kind", ctypes.c_int, name.encode(), _KIND_STRUCT))

    def member(self, type_id: int, name: str) -> tuple[int, int] | None:
        """Returns the member's offset and type, looking into anonymous structs and unions."""
        type_id = self.call("btf__resolve_type", ctypes.c_int, type_id) if type_id > 0 else -1
        if type_id < 0:
            return None
        address = self.call("btf__type_by_id", ctypes.c_void_p, type_id)
        _, info, _ = struct.unpack("III", ctypes.string_at(address, 12))
        if info >> 24 & 31 not in (_KIND_STRUCT, _KIND_UNION):
            return None
        members = ctypes.string_at(address + 12, 12 * (info & 0xFFFF))
        for name_offset, member_type, bits in struct.iter_unpack("III", members):
            offset = (bits & 0xFFFFFF) // 8
            if not name_offset and (inner := self.member(member_type, name)):
                return offset + inner[0], inner[1]
            if self.call("btf__name_by_offset", ctypes.c_char_p, name_offset) == name.encode():
                return offset, member_type
        return None

    def offset(self, path: str) -> int:
        outermost, *names = path.split(".")
        total, type_id = 0, self.named(outermost)
        for name in names:
            member = self.member(type_id, name)
            if member is None:
                raise Failure(f"this kernel has no {path}", "See docs/limits.md for the kernels that work.")
            total, type_id = total + member[0], member[1]
        return total


def kernel_offsets(library: ctypes.CDLL) -> dict[str, int]:
    types = _Types(library)
    try:
        offsets = {macro: types.offset(path) for macro, path in _OFFSETS.items()}
        has_tree = types.named("maple_range_64") > 0
        offsets |= {macro: types.offset(path) if has_tree else 0 for macro, path in _MAPLE_TREE.items()}
        return offsets | {
            "UPID_SIZE": types.call("btf__resolve_size", ctypes.c_long, types.named("upid")),
            "NODE_PIVOTS": (offsets["NODE_SLOT"] - offsets["NODE_PIVOT"]) // 8,
            "WIDE_NODE_PIVOTS": (offsets["WIDE_NODE_SLOT"] - offsets["NODE_PIVOT"]) // 8,
        }
    finally:
        types.call("btf__free", None)
