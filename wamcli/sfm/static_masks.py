"""Masking a scene's static regions before its pairs are matched."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from wamcli.geometry import Size
from wamcli.io.image_records import ImageRecord
from wamcli.io.images import apply_orientation
from wamcli.sfm.executors import Executor
from wamcli.sfm.options import StaticRegionOptions
from wamcli.sfm.pair_selection import sort_by_capture_order
from wamcli.sfm.scene_matching import match_missing_pairs
from wamcli.sfm.static_regions import Texture, explains_region, find_static_region
from wamcli.sfm.store import MatchStore

_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # Every other EXIF orientation is its own inverse.


@dataclass(frozen=True)
class _Sequence:
    """Images of one size in capture order, and the textures of a sample that is spread over them."""

    records: Sequence[ImageRecord]
    references: dict[ImageRecord, Texture]
    options: StaticRegionOptions

    def find_region(self, record: ImageRecord) -> np.ndarray | None:
        texture = self.references.get(record) or Texture.from_record(record, self.options)
        return find_static_region(texture, list(self.references.values()), self.options)

    def has_persistent_region(self) -> bool:
        """A camera that stops while traffic passes gives static regions too, but only in those frames."""
        allowed_miss_count = int((1 - self.options.min_image_ratio) * len(self.references))
        misses = (record for record in self.references if self.find_region(record) is None)
        return next(itertools.islice(misses, allowed_miss_count, None), None) is None


def get_mask_path(record: ImageRecord, directory: Path) -> Path:
    return directory / f"{record.name}.png"


def write_mask(record: ImageRecord, region: np.ndarray | None, directory: Path) -> ImageRecord:
    """Write the record's own mask less the static `region`, in COLMAP's layout. Return the record with that mask."""
    mask = record.read_mask()
    if region is not None:
        is_moving = cv2.resize(region.astype(np.uint8), record.metadata.size, interpolation=cv2.INTER_NEAREST) == 0
        mask = is_moving if mask is None else mask & is_moving
    if mask is None:
        return record
    path, orientation = get_mask_path(record, directory), record.metadata.orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(mask.astype(np.uint8) * 255)
    apply_orientation(image, _INVERSE_ORIENTATIONS.get(orientation, orientation)).save(path)
    return record.with_mask(path)


def _is_region_in_scene(sequence: _Sequence, store: MatchStore, executor: Executor) -> bool:
    """Match the rest of a few pairs, and return whether each one's geometry also explains the static region."""
    records, options, verified_count = sequence.records, sequence.options, 0
    starts = np.unique(np.linspace(0, len(records) - 2, options.probe_count).astype(int)).tolist()
    with tempfile.TemporaryDirectory() as directory:
        for offset, start in itertools.product(options.probe_offsets, starts):
            pair = records[start], records[min(start + offset, len(records) - 1)]
            regions = list(map(sequence.find_region, pair))
            first, second = (
                write_mask(record, region, Path(directory)) for record, region in zip(pair, regions, strict=True)
            )
            if regions[0] is not None and match_missing_pairs([(first, second)], store, executor)[0]:
                if not explains_region(store.read_pair(first, second), regions[0], first.metadata.size, options):
                    return False
                verified_count += 1
    return verified_count > 0


def find_static_regions(
    records: Sequence[ImageRecord], store: MatchStore, executor: Executor, options: StaticRegionOptions
) -> Iterator[tuple[ImageRecord, np.ndarray]]:
    """Yield each image that has a static region, and the mask of that region at a reduced resolution."""
    records_by_size = defaultdict[Size, list[ImageRecord]](list)
    for image in sort_by_capture_order(records):
        records_by_size[records[image].metadata.size].append(records[image])
    for group in (group for group in records_by_size.values() if len(group) > 2):
        sample = np.unique(np.linspace(0, len(group) - 1, options.reference_count).round().astype(int)).tolist()
        references = {group[index]: Texture.from_record(group[index], options) for index in sample}
        sequence = _Sequence(group, references, options)
        if sequence.has_persistent_region() and not _is_region_in_scene(sequence, store, executor):
            yield from ((record, region) for record in group if (region := sequence.find_region(record)) is not None)
