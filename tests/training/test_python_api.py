"""`captioner.train` and `captioner.evaluate`."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import captioner
from tests.runs import TINY, assert_same_run, load_checkpoint_dict, run_evaluation, run_training
from tests.training.interruption import TRAINING_STEP


def test_a_worker_thread_trains_and_evaluates_as_the_commands_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.use_deterministic_algorithms(False)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(captioner.train, TINY).result()
        assert not torch.are_deterministic_algorithms_enabled()
        scores = pool.submit(captioner.evaluate, run, ["split=val"]).result()
    assert [run] == list(Path.cwd().glob("runs/*"))
    assert captioner.train(TINY) == run
    assert_same_run(run, run_training(tmp_path / "command"))
    assert json.loads(json.dumps(scores)) == run_evaluation(run, tmp_path / "out", "split=val")[0]


def test_ctrl_c_saves_and_raises_keyboard_interrupt(tmp_path, monkeypatch):
    training_step, previous = getattr(*TRAINING_STEP), signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(
        *TRAINING_STEP, lambda *arguments: (signal.raise_signal(signal.SIGINT), training_step(*arguments))[1]
    )
    with pytest.raises(KeyboardInterrupt):
        captioner.train([*TINY, f"run_dir={tmp_path}"])
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert load_checkpoint_dict(tmp_path / "last.ckpt")["global_step"] == 1
    monkeypatch.undo()
    assert load_checkpoint_dict(captioner.train([*TINY, f"run_dir={tmp_path}"]) / "last.ckpt")["global_step"] == 8


@pytest.mark.parametrize("overrides", ["seed=1", {"seed": 1}, [1], ["seed=-1"], ["no_such_key=1"]])
def test_invalid_overrides_raise_user_error(overrides):
    with pytest.raises(captioner.UserError):
        captioner.train(overrides)
