"""A view of a video's bytes within an open file, and a check that the video is complete."""

import io
import os
import struct

MAX_BOXES = 10**6


class FileSlice(io.RawIOBase):
    """A byte range of an open file. It keeps its own position, because other jobs share the descriptor."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self.descriptor, self.offset, self.size = descriptor, offset, size
        self.position = 0

    def at(self, position: int, count: int) -> bytes:
        count = min(count, self.size - position)
        return os.pread(self.descriptor, count, self.offset + position) if count > 0 else b""

    def read(self, size: int = -1, /) -> bytes:
        data = self.at(self.position, self.size if size < 0 else size)
        self.position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self.position = max(0, offset + (0, self.position, self.size)[whence])
        return self.position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def is_truncated(file: FileSlice) -> bool:
    """Whether the container declares more bytes than there are. FFmpeg would silently play the rest."""
    head = file.at(0, 4)
    if head == b"\x1a\x45\xdf\xa3":
        segment = element_end(file, 0)
        return file.at(segment, 4) == b"\x18\x53\x80\x67" and element_end(file, segment) > file.size
    if head == b"RIFF":
        length = int.from_bytes(file.at(4, 4), "little")
        return file.size < 8 + length < 2**32
    return ends_inside_box(file)


def element_end(file: FileSlice, start: int) -> int:
    """Return where a Matroska element with a four-byte id ends, or 0 if unknown, as browsers record it."""
    field = file.at(start + 4, 8).ljust(8, b"\0")
    width = min(8, 9 - field[0].bit_length())
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(field[:width]) & unknown
    return 0 if length == unknown else start + 4 + width + length


def ends_inside_box(file: FileSlice) -> bool:
    """Whether an MP4 or MOV file ends inside a media box. Some cameras append other bytes, which is fine."""
    position = 0
    for _ in range(MAX_BOXES):
        length, kind, long_length = struct.unpack(">I4sQ", file.at(position, 16).ljust(16, b"\0"))
        length = long_length if length == 1 else length
        if length < 8:
            break
        if (position := position + length) > file.size:
            return kind in (b"mdat", b"moov", b"moof")
    return False
