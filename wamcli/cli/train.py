"""`wam train`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from wamcli.cli import options
from wamcli.cli.output import print_json, print_note, print_result, print_warning, set_verbosity, show_progress
from wamcli.errors import InputError
from wamcli.io.outputs import check_output_file
from wamcli.training.identity import compute_run_identity
from wamcli.training.outputs import DEPTH_DIRECTORY_NAME, check_training_outputs, has_resume_file
from wamcli.training.schedule import parse_schedule

EPILOG = """\b
Examples:
  wam train images/ -o mine.safetensors --minutes 120
  wam train images/ --labels labels/ --from default --stage joint:30 -o tuned.safetensors
  torchrun --nproc-per-node 2 -m wamcli train images/ -o mine.safetensors

\b
The weights are saved every minute. After an interruption, the same command resumes."""


def _print_metrics(metrics: Mapping[str, float | str]) -> None:
    values = (f"{value:.3g}" if isinstance(value, float) else value for value in metrics.values())
    print_note(", ".join(f"{name.replace('_', ' ')} {value}" for name, value in zip(metrics, values, strict=True)))


def _reject_options(values_by_flag: Mapping[str, object], condition: str) -> None:
    if flags := [flag for flag, value in values_by_flag.items() if value is not None]:
        raise InputError(f"{', '.join(flags)}: cannot be used {condition}")


def train(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Training images, in any subdirectories.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The weights to write (.safetensors).")
    ],
    labels: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Output of `wam label` for DIR, to add real pairs.")
    ] = None,
    initial_weights: Annotated[
        str | None, typer.Option("--from", metavar="NAME|FILE", help="Initial weights.  [default: random]")
    ] = None,
    minutes: Annotated[
        float | None, typer.Option(help="Duration of the default stages, without --stage.  [default: 60]")
    ] = None,
    stage: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME:MINUTES", help="encoder, context, fine, full, large, late or joint; repeatable."),
    ] = None,
    hold_out: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Use directories with this name only for validation; repeatable."),
    ] = None,
    ablate: Annotated[
        list[str] | None,
        typer.Option(metavar="CHANGE", help="An ablation, such as no-separators or anchors=8; repeatable."),
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Plot the loss curves at the end.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the initial weights and of the pair sampling.")] = 66,
    megadepth: Annotated[
        Path | None,
        typer.Option(
            metavar="INDEX", help="Use the published recipe: DIR is MegaDepth, and INDEX is LoFTR's index directory."
        ),
    ] = None,
    backbone: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --megadepth: ConvNeXt V2 Nano weights.")
    ] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="With --megadepth.  [default: 20]")] = None,
    batch: Annotated[
        int | None, typer.Option(min=1, help="With --megadepth: pairs per step, over all processes.  [default: 8]")
    ] = None,
    size: Annotated[
        int | None, typer.Option(min=64, help="With --megadepth: long side in pixels.  [default: 832]")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output files if they exist.")] = False,
    device: options.Device = "auto",
    json: options.Json = False,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Train the network on a directory of images."""
    is_main_process = os.environ.get("RANK", "0") == "0"
    set_verbosity(quiet or not is_main_process, verbose)
    if megadepth:
        flags = {"--stage": stage, "--minutes": minutes, "--labels": labels, "--hold-out": hold_out}
        _reject_options(flags, "with --megadepth")
    else:
        flags = {"--backbone": backbone, "--epochs": epochs, "--batch": batch, "--size": size}
        _reject_options(flags, "without --megadepth")
    if initial_weights:
        _reject_options({"--backbone": backbone}, "with --from")
    if stage and minutes is not None:
        print_warning("--minutes has no effect with --stage")
    schedule = parse_schedule(stage or [], 60 if minutes is None else minutes)

    from wamcli.io.discovery import describe_unread_files, find_files, is_input_image

    initial_weights_path = options.fetch_weights(initial_weights) if initial_weights else None
    file_paths = [] if megadepth else find_files(directory)
    image_paths, label_paths = list(filter(is_input_image, file_paths)), sorted(labels.glob("*.npz")) if labels else []
    input_paths = [initial_weights_path, backbone, *image_paths, *label_paths]
    check_training_outputs(output, input_paths, overwrite)
    if plot:
        options.check_plot_path(plot, input_paths, overwrite)
    for line in describe_unread_files(file_paths) if is_main_process else ():
        print_warning(f"skipped {line}")

    from wamcli.devices import select_device
    from wamcli.training.initialization import Initialization

    torch_device, initialization = select_device(device), Initialization(initial_weights_path, ablate or ())
    identity = compute_run_identity(
        image_paths=image_paths,
        label_paths=label_paths,
        initial_weights_path=initial_weights_path,
        backbone_path=backbone,
        megadepth_index_directory=megadepth,
        held_out_names=hold_out or (),
        seed=seed,
    )
    report = print_json if json else _print_metrics
    status = f"{'Resuming' if has_resume_file(output) else 'Training'} on {torch_device}"
    if megadepth:
        from wamcli.training.reference_trainer import ReferenceRecipe, ReferenceTrainer

        overrides = {"image_size": size, "batch_size": batch, "epoch_count": epochs}
        recipe = ReferenceRecipe(seed=seed, **{name: value for name, value in overrides.items() if value})
        reference_trainer = ReferenceTrainer(
            directory,
            megadepth,
            output_path=output,
            recipe=recipe,
            initialization=initialization,
            backbone_path=backbone,
            device=torch_device,
            identity=identity,
            overwrite=overwrite,
        )
        print_note(f"{status}: {recipe.epoch_count} epochs of {reference_trainer.steps_per_epoch} steps")
        with show_progress("Training") as update_progress:
            history = reference_trainer.run(report, update_progress)
    else:
        from wamcli.training.datasets import load_pair_sources
        from wamcli.training.trainer import StagedTrainer

        staged_trainer = StagedTrainer(
            *load_pair_sources(directory, labels, hold_out or [], output.with_name(DEPTH_DIRECTORY_NAME)),
            output_path=output,
            schedule=schedule,
            initialization=initialization,
            device=torch_device,
            seed=seed,
            identity=identity,
            overwrite=overwrite,
        )
        print_note(f"{status}: " + ", ".join(f"{name} {seconds / 60:.3g} min" for name, seconds in schedule))
        history = staged_trainer.run(report)
    if plot and is_main_process:
        from wamcli.visualization.training_curves import plot_training_curves

        check_output_file(plot, overwrite=overwrite)  # The file may have changed during training.
        plot_training_curves(plot, history)
    if is_main_process and not json:
        print_result(f"Wrote {output}, trained on {history[-1]['pairs']} pairs in total")
