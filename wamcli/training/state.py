"""The files beside the weights of a run: its metrics log and its resume file."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wamcli.errors import InputError, is_out_of_memory
from wamcli.io.files import compute_digest, compute_file_digest, replace_atomically, write_atomically
from wamcli.io.outputs import check_output_file
from wamcli.training.identity import RunIdentity
from wamcli.training.outputs import LOG_SUFFIX, RESUME_SUFFIX

RESUME_VERSION = 2
Metrics = dict[str, float | str]


def average_metrics(step_metrics: Sequence[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each metric over the steps in which it is finite, or 0 if there are none."""
    names = dict.fromkeys(name for metrics in step_metrics for name in metrics)
    return {
        name: float(np.ma.masked_invalid([metrics.get(name, np.nan) for metrics in step_metrics]).mean() or 0)
        for name in names
    }


class TrainingState:
    def __init__(self, weights_path: Path, plan: object, identity: RunIdentity, overwrite: bool = False) -> None:
        """A resume file is accepted only if it matches `identity` and `plan`, the schedule with the ablations."""
        self.resume_path, self.log_path = weights_path.with_suffix(RESUME_SUFFIX), weights_path.with_suffix(LOG_SUFFIX)
        self.plan, self.identity, self.overwrite = plan, identity, overwrite
        self.history: list[Metrics] = []
        self._digests: dict[str, list[str]] = {}  # by file name: the last two versions of each output

    def load(self) -> dict[str, Any] | None:
        """Restore `history` and return the `state` last passed to `save`, or None if there is no resume file."""
        if not self.resume_path.exists():
            return None
        try:
            stored = torch.load(self.resume_path, map_location="cpu", weights_only=True)
            version, plan = stored["version"], stored["plan"]
        except Exception as error:  # torch raises many exception types on a corrupt file.
            if is_out_of_memory(error):
                raise
            raise InputError(f"{self.resume_path}: cannot be resumed; delete it to restart the run") from error
        if version > RESUME_VERSION:
            raise InputError(f"{self.resume_path}: was written by a newer wam; upgrade to use it")
        differences = [] if plan == self.plan else ["schedule or --ablate"]
        if version > 1:  # Version 1 has no identity and no digests.
            differences += self.identity.find_differences(stored["identity"])
            self._digests = stored["digests"]
        if differences:
            raise InputError(
                f"{self.resume_path}: belongs to a run with other settings ({', '.join(differences)});"
                " pass the original values, or delete the file"
            )
        for name in self._digests:
            self._check_replaceable(self.resume_path.with_name(name))
        self.history = stored["history"]
        return stored["state"]

    def _check_replaceable(self, path: Path) -> None:
        check_output_file(path, (), self.overwrite, lambda _: compute_file_digest(path) in self._digests[path.name])

    def save(self, state: dict[str, Any], weight_files: Mapping[Path, bytes]) -> None:
        """Write `state`, the log and `weight_files`. Raise InputError if one was modified since the last save."""
        files = {**weight_files, self.log_path: "".join(json.dumps(row) + "\n" for row in self.history).encode()}
        for path, content in files.items():
            if path.name in self._digests:
                self._check_replaceable(path)
            previous_digests = [compute_file_digest(path)] if path.exists() else []
            self._digests[path.name] = [compute_digest(content), *previous_digests]
        stored = {
            "version": RESUME_VERSION,
            "plan": self.plan,
            "identity": self.identity.serialize(),
            "digests": self._digests,
            "history": self.history,
            "state": state,
        }
        with replace_atomically(self.resume_path) as temporary_path, temporary_path.open("wb") as file:
            torch.save(stored, file)
        for path, content in files.items():
            write_atomically(path, content)

    def delete_resume_file(self) -> None:
        self.resume_path.unlink(missing_ok=True)
