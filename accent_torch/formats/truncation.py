"""Tell a file that was cut short from one whose header merely has the wrong duration.

FFmpeg decodes either without complaint. The sizes in bytes that containers declare tell them apart.
"""

import re
from typing import BinaryIO, Literal


def is_truncated(file: BinaryIO, size: int) -> bool:
    return _declared_size(file, size) > size + 8  # some writers are off by a pad byte or a chunk header


def _declared_size(file: BinaryIO, size: int) -> int:
    head = file.read(4096)
    if head[:4] in (b"RIFF", b"FORM"):
        order: Literal["little", "big"] = "little" if head[:4] == b"RIFF" else "big"
        declared = int.from_bytes(head[4:8], order)
        # A program that writes to a pipe cannot know the size, and puts one near 2 or 4 GiB. Some miscount the header.
        return 0 if declared % (1 << 31) >= 0x7F00_0000 or declared >> 8 == 1 << 23 else declared - 64
    if head[4:8] == b"ftyp":
        return _boxes_end(file, size)
    if head[:4] == b"\x1aE\xdf\xa3" and (at := head.find(b"\x18S\x80g") + 4) >= 4 and at < len(head):
        width = 9 - head[at].bit_length()
        unknown = (1 << 7 * width) - 1
        declared = int.from_bytes(head[at : at + width]) & unknown
        return 0 if declared == unknown else at + width + declared
    if head[:4] == b"OggS":
        start = file.seek(max(0, size - (1 << 16)))
        tail = file.read()
        at = tail.rfind(b"OggS\0")
        segments = int.from_bytes(tail[at + 26 : at + 27])
        return start + at + 27 + segments + sum(tail[at + 27 : at + 27 + segments]) if at >= 0 else 0
    if head[:7] == b"NIST_1A" and b"shorten" not in head[:1024]:
        fields = dict(re.findall(rb"(\w+) -i (\d+)", head[:1024]))
        return int(fields.get(b"sample_count", 0)) * int(fields.get(b"sample_n_bytes", 1))
    start = 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1])) if head[:3] == b"ID3" else 0
    file.seek(start)
    xing = re.match(rb"\xff.{10,40}?(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", file.read(64), re.DOTALL)
    return int.from_bytes(xing[1]) - 1024 if xing else 0


def _boxes_end(file: BinaryIO, size: int) -> int:
    """Where the last top-level box of an MP4 or QuickTime file claims to end."""
    at = 0
    while at + 8 <= size:
        file.seek(at)
        header = file.read(16)
        length = int.from_bytes(header[:4])
        length = int.from_bytes(header[8:]) if length == 1 else length
        if length < 8 or (at + length > size and header[4:8] not in (b"mdat", b"moov", b"moof")):
            return 0  # a box that runs to the end of the file, or a camera's own trailer
        at += length
    return at
