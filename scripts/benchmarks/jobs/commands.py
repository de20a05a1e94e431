"""The time of each command, and of the Python API in a running process."""

from functools import partial

from benchmarks.context import BenchmarkContext, time_call
from benchmarks.datasets import get_flickr8k
from benchmarks.runs import run_training, time_captioning, time_training_step
from benchmarks.tables import print_header, print_row
from captioner.checkpoints.checkpoint import LAST, Checkpoint
from captioner.vision.image_files import find_images


def measure_commands(context: BenchmarkContext) -> None:
    dataset, siglip_dataset = get_flickr8k(context, ""), get_flickr8k(context)
    run = run_training(context, dataset, "trainer.max_epochs=1")
    boltzmann_run = run_training(context, siglip_dataset, "experiment=dbm trainer.max_steps=3")
    posterior_overrides = "experiment=bayesian trainer.limit_train_batches=10 trainer.min_steps=null"
    posterior_run = run_training(context, siglip_dataset, posterior_overrides)
    stored_images, photo_directory = [e.path for e in dataset.splits[1].split.examples], context.make_directory()
    for path in stored_images:  # one more byte makes a photo new to the store
        (photo_directory / path.name).write_bytes(path.read_bytes() + b"\0")
    new_images, sentence = find_images([photo_directory]), "a dog runs on the grass"

    def time_command(arguments: list[object]) -> float:
        return context.run_command(*arguments).seconds

    print_header("command, as a whole process", "seconds")
    for name, arguments in {
        "`--help`": ["--help"],
        "`train --help`": ["train", "--help"],
        "`check`, all of Flickr8k": ["check", *dataset.overrides],
        "`caption`, one new image": ["caption", run, new_images[0]],
        "`caption`, 1,000 new images": ["caption", run, photo_directory],
        "`caption`, 1,000 stored images": ["caption", run, *stored_images],
        "`caption`, the same from 13 posterior samples": ["caption", posterior_run, *stored_images],
        "`evaluate`, 1,000 images": ["evaluate", run, "split=val"],
        "`report` on that": ["report", run, "--split", "val"],
        "`search`, 8,091 stored images": ["search", run, stored_images[0].parent, sentence],
        "`align`, one new image": ["align", run, new_images[0], sentence],
        "`tag`, one new image": ["tag", boltzmann_run, new_images[0]],
        "`tag`, 1,000 stored images": ["tag", boltzmann_run, *stored_images],
    }.items():
        print_row(name, *context.compute_medians(partial(time_command, arguments)))

    print_header("in a running process", "seconds")
    context.run_in_worker(time_captioning, run, new_images[:8], {})
    inputs = {"one new image": new_images[8], "100 new images": new_images[:100], "1,000 stored images": stored_images}
    for name, images in inputs.items():
        timer = partial(context.run_in_worker, time_captioning, run, images, {})
        print_row(f"`Captioner.caption`, {name}", *context.compute_medians(timer))
    timer = partial(time_call, Checkpoint.load(run / LAST).save, context.make_directory() / LAST)
    print_row("saving `last.ckpt`", *context.compute_medians(timer))
    joint_overrides = "experiment=dbm objectives.boltzmann.pretraining=[0,0,0]"
    for name, source, overrides, steps_per_epoch in (
        ("the default model", dataset, "", 120),
        ("the Boltzmann machine's joint training", siglip_dataset, joint_overrides, 60),
    ):
        (step_seconds,) = context.compute_medians(partial(time_training_step, context, source, overrides, 20))
        print_row(f"an epoch of {name}", steps_per_epoch * step_seconds)
