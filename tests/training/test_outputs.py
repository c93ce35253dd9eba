def test_train_replaces_no_input_or_foreign_file(wam, training_directory, tmp_path):
    output_path, image_path = tmp_path / "w.safetensors", training_directory / "unrelated/0.jpg"
    command = "train", training_directory, "-o", output_path
    assert wam(*command, "--plot", image_path, "--overwrite").is_input_error("one of the inputs")
    output_path.with_suffix(".jsonl").write_text("user data")
    assert wam(*command).is_input_error("w.jsonl", "--overwrite")
    output_path.write_text("user data")
    assert wam(*command, "--from", output_path, "--overwrite").is_input_error("one of the inputs")
