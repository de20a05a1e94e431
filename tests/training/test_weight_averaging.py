"""The exponential moving average of the weights."""

import torch

from tests.runs import load_checkpoint_dict, run_training


def test_the_best_checkpoint_holds_the_average(tmp_path):
    overrides = ["schedule.final=1", "schedule.warmup_steps=0", "trainer.limit_val_batches=0", "averaging.decay=0.15"]
    run_directories = [
        run_training(tmp_path / str(steps), *overrides, f"trainer.max_steps={steps}") for steps in (2, 3)
    ]
    previous_average, weights, average = (
        load_checkpoint_dict(run_directories[index] / f"{name}.ckpt")["state_dict"]
        for index, name in [(0, "best"), (1, "last"), (1, "best")]
    )
    torch.testing.assert_close(
        average, {name: 0.15 * previous_average[name] + 0.85 * weights[name] for name in weights}
    )
