"""Tar shards, as img2dataset, DataComp and `elip prepare` write them. Members are never unpickled or extracted."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from elip.data.options import SourceOptions
from elip.data.sources.reading import Reading
from elip.data.sources.rows import ImageRef, Row, is_image_name
from elip.data.sources.samples import Sample, SampleReader, Sidecar, is_sidecar, suffix_of
from elip.data.sources.tar_headers import Member, read_members
from elip.errors import ElipError

type Members = dict[str, Member]
"""A sample's members, by the part of their names after the key, in lower case."""


def read_tar(path: Path, options: SourceOptions, reading: Reading) -> Iterator[Row]:
    reading.layout("tar shards")
    name = str(path)
    with path.open("rb") as file:
        keys = _by_key(file, path, reading)
        image_parts = _find_image_parts({part for members in keys for part in members}, options)
        samples: list[Sample] = []
        for members in keys:
            for part, others in _samples(members, image_parts, path, options, reading):
                sidecars = {
                    own: Sidecar(f"{name}#{each.name}", each.size, partial(_read, file, each))
                    for own, each in others.items()
                }
                image = members[part]
                reading.role("images", f"'.{suffix_of(part)}'")
                samples.append((ImageRef(name, image.name, image.offset, image.size), sidecars))
        yield from chain.from_iterable(SampleReader(path, options, reading).read(lambda: samples))


def _find_image_parts(parts: set[str], options: SourceOptions) -> set[str]:
    """Returns the member names, without their key, that hold the images of a whole shard.

    --image-column may be meant for another source of the command, so it applies only if the shard has such a member.
    """
    images = {part for part in parts if is_image_name(f".{part}")}
    if not (chosen := (options.image_column or "").lower().lstrip(".")):
        return images
    return {part for part in images if part.rpartition(".")[0] == chosen} | (parts & {chosen}) or images


def _read(file: BinaryIO, member: Member) -> bytes:
    file.seek(member.offset)
    return file.read(member.size)


def _by_key(file: BinaryIO, path: Path, reading: Reading) -> list[Members]:
    """As in WebDataset, a key ends at the first dot of a member's own name."""
    keys: dict[tuple[str, str], Members] = {}
    for member in read_members(file, path):
        folder, _, name = member.name.rpartition("/")
        key, _, part = name.partition(".")
        if not key or not member.is_file:
            reading.skip("hidden members and links", member.name)
        elif keys.setdefault((folder, key), {}).setdefault(part.lower(), member) is not member:
            raise ElipError(f"{path} holds {member.name} twice, so two samples would be merged. Use unique keys.")
    return list(keys.values())


def _samples(
    members: Members, image_parts: set[str], path: Path, options: SourceOptions, reading: Reading
) -> Iterator[tuple[str, Members]]:
    """Each image of one key, with its sidecars."""
    images = [part for part in members if part in image_parts]
    others = {part: member for part, member in members.items() if part not in images}
    if len(images) == 1:
        yield images[0], others
        return
    # Several images: either the key itself holds a dot, as in `img.v1.jpg` with `img.v1.txt`, or they share a caption.
    stems = {part.rpartition(".")[0]: part for part in images}
    shared = [part for part in others if is_sidecar(part) and part.rpartition(".")[0] not in stems]
    if images and options.reads_text and (shared or (len(stems) < len(images) and others)):
        names = ", ".join(members[part].name for part in images)
        raise ElipError(f"{path}: {names} share one key. Name the one to use, as in --image-column {images[0]}.")
    for image in images:
        own = [part for part in others if part.rpartition(".")[0] == image.rpartition(".")[0]]
        yield image, {suffix_of(part): others.pop(part) for part in own}
    reading.skip_files((member.name for member in others.values()), "members of no image")
