"""The framing of a trace: a header, then checksummed and compressed blocks. See docs/format.md."""

import contextlib
import enum
import os
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import zstandard

MAGIC = b"TNSRSNP\n"
VERSION = 1
FILE_HEADER = struct.Struct("<8sI")
MAX_RAW_BYTES = 1 << 30
_FIELDS = struct.Struct("<IIIqq")
_CHECKSUMS = struct.Struct("<II")
_HEADER_BYTES = _FIELDS.size + _CHECKSUMS.size


class Kind(enum.IntEnum):
    NOTES = 1
    CHECKPOINT = 2
    CHUNK = 3
    CENSUS = 4


class Damaged(Exception):
    """A block cannot be what a recorder wrote."""


class Block(NamedTuple):
    kind: int
    size: int
    raw_size: int
    start_ns: int
    end_ns: int
    checksum: int
    offset: int  # Of its payload.


def pack(kind: Kind, start_ns: int, end_ns: int, raw: bytes) -> bytes:
    payload = zstandard.compress(raw, 3)
    fields = _FIELDS.pack(kind, len(payload), len(raw), start_ns, end_ns)
    return fields + _CHECKSUMS.pack(zlib.crc32(fields), zlib.crc32(payload)) + payload


def scan(descriptor: int, offset: int, size: int) -> Iterator[Block]:
    """The whole blocks between two offsets, without their payloads."""
    while len(header := os.pread(descriptor, _HEADER_BYTES, offset)) == _HEADER_BYTES:
        header_checksum, checksum = _CHECKSUMS.unpack_from(header, _FIELDS.size)
        if zlib.crc32(header[: _FIELDS.size]) != header_checksum:
            raise Damaged("a block's header fails its checksum")
        kind, length, raw_size, start_ns, end_ns = _FIELDS.unpack_from(header)
        if not 0 <= start_ns <= end_ns < 1 << 62:
            raise Damaged("a block's times are impossible")
        block = Block(kind, length, raw_size, start_ns, end_ns, checksum, offset + _HEADER_BYTES)
        offset = block.offset + block.size
        if offset > size:
            return
        yield block


class Payload:
    """Decompresses only as far as it is read: a pass over one small table need not pay for the large ones."""

    def __init__(self, descriptor: int, block: Block) -> None:
        if max(block.size, block.raw_size) > MAX_RAW_BYTES:
            raise Damaged("a block is impossibly large")
        payload = os.pread(descriptor, block.size, block.offset)
        if zlib.crc32(payload) != block.checksum:
            raise Damaged("a block fails its checksum")
        with _decompressing():
            if zstandard.frame_content_size(payload) != block.raw_size:
                raise Damaged("a block is not the size that it claims")
        self.size = block.raw_size
        self._stream = zstandard.ZstdDecompressor().stream_reader(payload)

    def read(self, offset: int, count: int) -> bytes:
        """Offsets must not go back."""
        with _decompressing():
            if self._stream.tell() <= offset <= offset + count <= self.size:
                self._stream.seek(offset)
                if len(raw := self._stream.read(count)) == count:
                    return raw
        raise Damaged("a block is shorter than its contents")


@contextlib.contextmanager
def _decompressing() -> Iterator[None]:
    try:
        yield
    except zstandard.ZstdError as error:
        raise Damaged(f"a block does not decompress ({error})") from None


def unpack(descriptor: int, block: Block) -> bytes:
    return Payload(descriptor, block).read(0, block.raw_size)
