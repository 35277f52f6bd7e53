"""Another process's memory, however it is reached."""

from collections.abc import Callable

# From an address and a size to exactly that many bytes, or Unreadable.
Read = Callable[[int, int], bytes]


class Unreadable(Exception):
    """The memory is not there, or does not hold what it should."""


def word(read: Read, address: int, size: int = 8, signed: bool = False) -> int:
    return int.from_bytes(read(address, size), "little", signed=signed)


def with_copies(copies: list[tuple[int, bytes]], fallback: Read) -> Read:
    """Prefers copies that were taken at the right moment to what is there now."""

    def read(address: int, size: int) -> bytes:
        for start, data in copies:
            if start <= address and address + size <= start + len(data):
                return data[address - start : address - start + size]
        return fallback(address, size)

    return read
