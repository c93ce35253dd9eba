import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from wamcli.training import trainer


def test_train_resumes_after_an_interrupt(wam, training_directory, label_directory, tmp_path, monkeypatch):
    def raise_interrupt(_metrics):
        raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "TRAINER_OPTIONS", replace(trainer.TRAINER_OPTIONS, validation_pair_count=1))
    output_path = tmp_path / "w.safetensors"
    stage_flags = "--stage", "encoder:0.001", "--stage", "fine:0.001"
    command = "train", training_directory, "-o", output_path, *stage_flags, "--hold-out", "unrelated"
    with monkeypatch.context() as patch:
        patch.setattr("wamcli.cli.train._print_metrics", raise_interrupt)
        assert wam(*command).code == 130
    interrupted_tensors = load_file(output_path)
    assert wam("train", training_directory, "-o", output_path).is_input_error("other settings")
    for flag, value in (("--seed", 1), ("--from", "default"), ("--labels", label_directory), ("--hold-out", "depth")):
        assert wam(*command, flag, value).is_input_error("other settings", f"({flag})")
    content = output_path.read_bytes()
    output_path.write_bytes(b"the user's weights")
    assert wam(*command).is_input_error(output_path, "--overwrite")
    output_path.write_bytes(content)
    assert wam(*command, "--plot", tmp_path / "curves.png").code == 0
    updated_modules = {
        name.split(".")[1]
        for name, tensor in load_file(output_path).items()
        if not torch.equal(tensor, interrupted_tensors[name])
    }
    assert "inter_fpn" in updated_modules
    assert "coarse_matching" not in updated_modules
    history = [json.loads(line) for line in output_path.with_suffix(".jsonl").read_text().splitlines()]
    assert [record["stage"] for record in history] == ["encoder", "fine"]
    assert "validation_fine_loss" in history[-1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["curves.png", "w.jsonl", "w.safetensors"]
    assert wam(*command).is_input_error("--overwrite")


@pytest.mark.parametrize("flag", ["--epochs", "--batch", "--size"])
def test_train_rejects_reference_flags_without_megadepth(wam, training_directory, tmp_path, flag):
    result = wam("train", training_directory, "-o", tmp_path / "w.safetensors", flag, 64)
    assert result.is_input_error(flag, "without --megadepth")
