"""Which pairs of a scene to match first: pair modes, pair lists and retrieval files."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from wamcli.errors import InputError
from wamcli.io.image_records import ImageRecord
from wamcli.io.text import NameIndex, read_data_lines, split_name_pair
from wamcli.sfm.options import ViewGraphOptions
from wamcli.sfm.view_graph import IndexPair, Rankings, order_pair

MAX_EXHAUSTIVE_PAIR_COUNT = 2_000_000
NamePair = tuple[str, str]
PairMode = Literal["auto", "exhaustive", "sequential", "list"]
_EXPECTED_NAMES = "images of the scene"


@dataclass(frozen=True)
class PairSelection:
    mode: PairMode = "auto"
    listed: Collection[NamePair] = ()
    excluded: Collection[NamePair] = ()

    @property
    def is_adaptive(self) -> bool:
        """Whether pairs are added from the images' rankings, depending on the results of earlier pairs."""
        return self.mode in ("auto", "sequential")


def read_pair_list(path: Path, names: Collection[str]) -> list[NamePair]:
    """Read two of `names` from each line. Names are relative to the image directory."""
    resolve_name = NameIndex(names).resolve
    pairs = (
        split_name_pair(line, resolve_name, location, _EXPECTED_NAMES)
        for location, line in read_data_lines(path, resolve_name)
    )
    return [(resolve_name(first) or first, resolve_name(second) or second) for first, second in pairs]


def read_pair_selection(
    mode: PairMode, pair_list_path: Path | None, exclude_path: Path | None, names: Collection[str]
) -> PairSelection:
    """Read both pair lists, if given. `pair_list_path` overrides `mode`."""
    listed, excluded = (read_pair_list(path, names) if path else [] for path in (pair_list_path, exclude_path))
    if pair_list_path and not listed:
        raise InputError(f"{pair_list_path}: lists no pairs")
    return PairSelection("list" if pair_list_path else mode, listed, excluded)


def read_rankings(path: Path, query_names: Collection[str], map_names: Sequence[str]) -> dict[str, list[int]]:
    """Read hloc's retrieval file, with a query and a map image on each line. Return indices into `map_names`.

    Lines of other queries are ignored, because hloc's published files contain some.
    """
    indices_by_name = {name: index for index, name in enumerate(map_names)}
    rankings: dict[str, list[int]] = {name: [] for name in query_names}
    query_index, map_index = NameIndex(query_names), NameIndex(map_names)

    def resolve_name(name: str) -> str | None:
        return query_index.resolve(name) or map_index.resolve(name)

    for location, line in read_data_lines(path, resolve_name):
        fields = line.split()
        if len(fields) == 2 and not query_index.resolve(fields[0]) and map_index.resolve(fields[1]):
            continue
        first, second = split_name_pair(line, resolve_name, location, _EXPECTED_NAMES)
        query_name, map_name = query_index.resolve(first), map_index.resolve(second)
        if query_name is None or map_name is None:
            raise InputError(f"{location}: expected a query, then a map image")
        rankings[query_name].append(indices_by_name[map_name])
    if not any(rankings.values()):
        raise InputError(f"{path}: names none of the queries")
    return rankings


def to_index_pairs(records: Sequence[ImageRecord], name_pairs: Collection[NamePair]) -> set[IndexPair]:
    """Convert the pairs of two different images of `records`, and drop the others."""
    indices = {record.name: index for index, record in enumerate(records)}
    return {
        order_pair(indices[first], indices[second])
        for first, second in name_pairs
        if first != second and first in indices and second in indices
    }


def sort_by_capture_order(records: Sequence[ImageRecord]) -> list[int]:
    """Return the indices of `records` in natural order of their names: frame 9 precedes frame 10."""
    keys = [
        ["".join(run).zfill(20 if is_digit else 0) for is_digit, run in itertools.groupby(record.name, str.isdigit)]
        for record in records
    ]
    return sorted(range(len(records)), key=keys.__getitem__)


def select_initial_pairs(
    records: Sequence[ImageRecord], selection: PairSelection, rankings: Rankings, options: ViewGraphOptions
) -> set[IndexPair]:
    """Return the pairs that `selection.mode` starts with, including any excluded ones."""
    image_count = len(records)
    if selection.mode == "list":
        return to_index_pairs(records, selection.listed)
    if selection.mode == "exhaustive":
        if image_count * (image_count - 1) // 2 > MAX_EXHAUSTIVE_PAIR_COUNT:
            raise InputError(
                f"{image_count} images exceed the limit of {MAX_EXHAUSTIVE_PAIR_COUNT:,} pairs; use --pairs auto"
            )
        return set(itertools.combinations(range(image_count), 2))
    if selection.mode == "sequential":
        order, offsets = sort_by_capture_order(records), options.sequential_offsets
        return {order_pair(*pair) for offset in offsets for pair in zip(order, order[offset:], strict=False)}
    return {
        order_pair(image, candidate)
        for image, ranking in enumerate(rankings)
        for candidate in ranking[: options.initial_neighbor_count]
    }
