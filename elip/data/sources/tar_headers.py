"""The headers of a tar file. Plain ones are read and written here, since tarfile takes ten times as long for each."""

import re
import tarfile
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

from elip.errors import ElipError, first_line

BLOCK = tarfile.BLOCKSIZE
_END = bytes(BLOCK)
_ONLY_TIMES = re.compile(rb"(?:\d+ [acm]time=[\d.]+\n)*")
_TEMPLATE = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    is_file: bool = True


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _checksum(header: bytes) -> int:
    """The sum of the bytes, with the checksum's own field as spaces. Adler-32 holds that sum, plus 1."""
    return (zlib.adler32(header[:148] + header[156:]) & 0xFFFF) - 1 + 8 * ord(" ")


def header_of(name: str, size: int) -> bytes:
    """For a file with a short name in ASCII."""
    header = b"%b%b%011o%b" % (name.encode().ljust(100, b"\0"), _TEMPLATE[100:124], size, _TEMPLATE[135:])
    return b"%b%06o%b" % (header[:148], _checksum(header), header[154:])


def read_members(file: BinaryIO, path: Path) -> list[Member]:
    """All but the folders."""
    try:
        return _plain_members(file)
    except ValueError:
        file.seek(0)
        return _any_members(file, path)


def _plain_members(file: BinaryIO) -> list[Member]:
    """Raises ValueError at anything but files with short names, as img2dataset and WebDataset write them."""
    members, offset = [], 0
    while (header := file.read(BLOCK)) != _END:
        if len(header) < BLOCK or header[345] or int(header[148:156].strip(b"\0 "), 8) != _checksum(header):
            raise ValueError
        size, kind = int(header[124:136].strip(b"\0 "), 8), header[156:157]
        if size < 0:
            raise ValueError
        if kind == b"0":
            members.append(Member(header[:100].partition(b"\0")[0].decode(), offset + BLOCK, size))
        elif not (kind == b"x" and size < BLOCK and _ONLY_TIMES.fullmatch(file.read(size))):
            raise ValueError
        offset = file.seek(offset + BLOCK + padded(size))
    return members


def _any_members(file: BinaryIO, path: Path) -> list[Member]:
    remedy = "Download or write it again; a compressed shard must be unpacked to a plain .tar."
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            members = [Member(m.name, m.offset_data, m.size, m.isreg()) for m in archive if not m.isdir()]
            end = archive.offset
    except tarfile.TarError as error:
        raise ElipError(f"{path} is not a whole tar file ({first_line(error)}). {remedy}") from error
    # tarfile takes a cut inside a header, or between members, for the end of the archive.
    file.seek(end)
    if file.read(BLOCK) != _END:
        raise ElipError(f"{path} is cut short or damaged at byte {end:,}. {remedy}")
    return members
