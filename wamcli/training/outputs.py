"""The names of a training run's output files, and the checks made before the run starts."""

import glob
from collections.abc import Sequence
from pathlib import Path

from wamcli.errors import InputError
from wamcli.io.outputs import check_not_input, check_output_file, check_parent_directory

LOG_SUFFIX, RESUME_SUFFIX = ".jsonl", ".resume"
DEPTH_DIRECTORY_NAME = "wam-depth"


def get_epoch_path(weights_path: Path, epoch_number: int) -> Path:
    """Return the path of the weights after `epoch_number`, which starts at 1."""
    return weights_path.with_suffix(f".epoch{epoch_number}.safetensors")


def has_resume_file(weights_path: Path) -> bool:
    return weights_path.with_suffix(RESUME_SUFFIX).exists()


def check_training_outputs(weights_path: Path, input_paths: Sequence[Path | None], overwrite: bool) -> None:
    """Raise InputError if a run that writes `weights_path` would replace an input or, without `overwrite`, any file.

    A resumed run may replace its existing outputs. `TrainingState` checks that they are unmodified.
    """
    if weights_path.suffix != ".safetensors":
        raise InputError(f"{weights_path}: the name must end in .safetensors")
    check_parent_directory(weights_path)
    check_not_input(weights_path.with_suffix(RESUME_SUFFIX), input_paths)
    epoch_paths = weights_path.parent.glob(f"{glob.escape(weights_path.stem)}.epoch*.safetensors")
    for path in (weights_path, weights_path.with_suffix(LOG_SUFFIX), *epoch_paths):
        check_output_file(path, input_paths, overwrite=True)
        # Even unmodified outputs of wam are protected here, because they take hours to reproduce.
        if path.exists() and not has_resume_file(weights_path) and not overwrite:
            raise InputError(f"{path}: exists; choose another name, or pass --overwrite")
