"""The options and inputs that a resumed run must have in common with the interrupted run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wamcli.io.files import compute_file_digest


@dataclass(frozen=True)
class RunIdentity:
    options: Mapping[str, object]  # by flag; files are represented by their digests
    image_keys: Sequence[str]  # Only half of the stored keys must remain, so that a corrupt image can be removed.

    def serialize(self) -> dict[str, Any]:
        return {"options": dict(self.options), "image_keys": list(self.image_keys)}

    def find_differences(self, stored: Mapping[str, Any]) -> list[str]:
        """Return the flags whose values differ from the serialized identity `stored`, and "DIR" if the images do."""
        flags = [flag for flag, value in self.options.items() if stored["options"].get(flag) != value]
        shared_count = len(set(self.image_keys).intersection(stored["image_keys"]))
        return flags + ["DIR"] * (2 * shared_count < len(stored["image_keys"]))


def compute_run_identity(
    *,
    image_paths: Iterable[Path],
    label_paths: Sequence[Path],
    initial_weights_path: Path | None,
    backbone_path: Path | None,
    megadepth_index_directory: Path | None,
    held_out_names: Iterable[str],
    seed: int,
) -> RunIdentity:
    """Identify images by their name and file size, and all other input files by their content."""
    list_paths = megadepth_index_directory.glob("trainvaltest_list/*.txt") if megadepth_index_directory else ()
    paths_by_flag: dict[str, Sequence[Path | None]] = {
        "--from": [initial_weights_path],
        "--backbone": [backbone_path],
        "--labels": label_paths,
        "--megadepth": sorted(list_paths),
    }
    digests = {flag: [compute_file_digest(path) for path in paths if path] for flag, paths in paths_by_flag.items()}
    return RunIdentity(
        options={**digests, "--seed": seed, "--hold-out": sorted(set(held_out_names))},
        image_keys=[f"{path.name!a} {path.stat().st_size}" for path in image_paths if path.is_file()],
    )
