"""Covering a set of pairs with tiles: rectangles of queries and images, each of which is one matrix product.

Shapes: P pairs, G tiles that are computed together, Q and I the most queries and images of one of them.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

MAX_WASTE = 2
"""Several images share a tile only if it has at most this multiple of the pairs that were asked for."""


class Tiles(NamedTuple):
    queries: np.ndarray
    """[G, Q], padded with -1."""
    images: np.ndarray
    """[G, I], padded with image 0."""
    pairs: np.ndarray
    """The numbers of the pairs that these tiles cover."""
    cells: np.ndarray
    """Where each of those pairs lies in the flattened [G, Q, I]."""


def plan_tiles(
    query_of_pair: np.ndarray,
    image_of_pair: np.ndarray,
    query_lengths: np.ndarray,
    max_shape: tuple[int, int],
    fits: Callable[[int, int], bool],
) -> Iterator[Tiles]:
    """Tiles of at most `max_shape` queries and images, in batches of tiles of similar size.

    `fits(tokens, images)` says whether a batch may have that many padded tokens, in tiles of that many images.
    """
    if not len(query_of_pair):
        return
    tile_of_pair = _tile_of_pair(query_of_pair, image_of_pair, *max_shape)
    rows, columns = _members(tile_of_pair, query_of_pair), _members(tile_of_pair, image_of_pair)
    tokens, widths = np.bincount(rows.tiles, query_lengths[rows.numbers]).astype(int), np.bincount(columns.tiles)
    batches: list[list[int]] = []
    for tile in np.lexsort((-tokens, -widths)).tolist():
        first = batches[-1][0] if batches else tile
        if (
            batches
            and widths[tile] == widths[first]
            and fits((len(batches[-1]) + 1) * tokens[first], int(widths[first]))
        ):
            batches[-1].append(tile)
        else:
            batches.append([tile])
    for batch in batches:
        slot = np.full(len(tokens), -1)
        slot[batch] = np.arange(len(batch))
        queries, images = rows.grid(slot, padding=-1), columns.grid(slot, padding=0)
        pairs = np.flatnonzero(slot[tile_of_pair] >= 0)
        row, column = (members.places[members.of_pair[pairs]] for members in (rows, columns))
        yield Tiles(
            queries, images, pairs, (slot[tile_of_pair[pairs]] * queries.shape[1] + row) * images.shape[1] + column
        )


class _Members(NamedTuple):
    """The distinct queries of every tile, or its distinct images, sorted by tile."""

    tiles: np.ndarray
    numbers: np.ndarray
    places: np.ndarray
    """Each one's place within its tile."""
    of_pair: np.ndarray
    """[P]: which of them each pair has."""

    def grid(self, slot: np.ndarray, padding: int) -> np.ndarray:
        """[G, most members], of the tiles whose `slot` is not -1."""
        inside = slot[self.tiles] >= 0
        grid = np.full((slot.max() + 1, self.places[inside].max() + 1), padding)
        grid[slot[self.tiles[inside]], self.places[inside]] = self.numbers[inside]
        return grid


def _members(tile_of_pair: np.ndarray, number_of_pair: np.ndarray) -> _Members:
    count = number_of_pair.max() + 1
    keys, of_pair = np.unique(tile_of_pair * count + number_of_pair, return_inverse=True)
    tiles, numbers = np.divmod(keys, count)
    return _Members(tiles, numbers, np.arange(len(keys)) - tiles.searchsorted(tiles), of_pair)


def _tile_of_pair(queries: np.ndarray, images: np.ndarray, max_queries: int, max_images: int) -> np.ndarray:
    lowest, highest = np.full(images.max() + 1, queries.max() + 1), np.full(images.max() + 1, -1)
    np.minimum.at(lowest, images, queries)
    np.maximum.at(highest, images, queries)
    # A training step holds groups that share no query. One ends where all later images have only later queries.
    ends = np.maximum.accumulate(highest)[:-1] < np.minimum.accumulate(lowest[::-1])[::-1][1:]
    group = np.append(0, ends.cumsum())
    # Each block of up to `max_images` images of one group is known by its first image.
    block = (np.arange(len(group)) - (np.arange(len(group)) - group.searchsorted(group)) % max_images)[images]
    size = np.bincount(_members(block, queries).tiles) * np.bincount(_members(block, images).tiles)
    block = np.where((size <= MAX_WASTE * np.bincount(block))[block], block, images)
    rows = _members(block, queries)
    starts_a_tile = rows.places % max_queries == 0
    return (starts_a_tile.cumsum() - 1)[rows.of_pair]
