"""`max_length: auto` follows the training captions, and every search on a run uses that run's limit."""

import json

import pytest

from captioner import Captioner
from captioner.checkpoints.checkpoint import Checkpoint
from captioner.cli import main
from captioner.config.composition import compose
from captioner.config.schema import DecodeConfig
from captioner.decoding.lengths import (
    compute_length_limit,
    inherit_length_limit,
    inherit_length_limits,
    resolve_length_limits,
)
from tests.runs import TINY, load_checkpoint_dict, read_metrics_rows, run_evaluation, run_training, write_table

LONG_CAPTION = " ".join(f"w{index}" for index in range(30))


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([3], 20),
        ([120], 120),
        ([5, 60], 60),
        ([8] * 20 + [35], 35),
        ([30] * 20 + [250], 30),
        ([8] * 950 + [45] * 49 + [250], 45),
        ([8] * 990 + [250] * 10, 20),
    ],
)
def test_ordinary_captions_fit_and_outliers_do_not(lengths, expected):
    assert compute_length_limit(lengths) == expected


@pytest.mark.parametrize(
    ("decode", "expected"),
    [
        ({"kind": "sample"}, 30),
        ({"kind": "beam", "max_length": "auto"}, 30),
        ({"kind": "beam", "max_length": "auto", "min_length": 40}, 40),
        ({"kind": "beam", "max_length": 5}, 5),
        ({"kind": "custom.Search"}, None),
    ],
)
def test_only_an_automatic_limit_is_inherited(decode, expected):
    run_decode = DecodeConfig.from_dict({"kind": "beam", "max_length": 30})
    assert inherit_length_limit(decode, run_decode).get("max_length") == expected
    config = compose("train", TINY)
    inherited = inherit_length_limits(config.replace(decode=decode), config.replace(decode=run_decode))
    assert inherited.decode.max_length == expected


def test_a_resumed_config_inherits_every_resolved_limit():
    config = compose("train", [*TINY, "decode.max_length=auto"])
    resolved = resolve_length_limits(config, 50)
    sections = (resolved.decode, resolved.objectives.self_critical, resolved.region_decode)
    assert [section.max_length for section in sections] == [50, 50, 20]
    assert list(resolved.objectives.get_objectives()) == list(config.objectives.get_objectives())
    assert inherit_length_limits(config, resolved) == resolved


def test_a_model_of_long_captions_generates_them_untruncated(tmp_path, capsys):
    overrides = [*write_table(tmp_path, dict.fromkeys(("train", "val", "test"), LONG_CAPTION)), "alignment=none"]
    overrides += ["optimizer.lr=0.03", "trainer.check_val_every_n_epoch=100"]
    run, image = run_training(tmp_path / "run", *overrides, "trainer.max_epochs=40"), tmp_path / "test0.png"
    run_training(run, *overrides, "trainer.max_epochs=41")  # resuming keeps the limits
    assert load_checkpoint_dict(run / "last.ckpt")["global_step"] == 41
    config = Checkpoint.load(run / "last.ckpt").settings
    sections = (config.decode, config.objectives.self_critical, config.region_decode)
    assert [section.max_length for section in sections] == [30, 30, 12]
    assert float([row for row in read_metrics_rows(run) if row["val/Bleu_4"]][-1]["val/Bleu_4"]) == pytest.approx(1)

    metrics, predictions = run_evaluation(run, tmp_path / "out", "decode=greedy")
    assert (metrics["decode"]["max_length"], predictions[0]["caption"]) == (30, LONG_CAPTION)
    assert Captioner.load(run).caption(image, kind="sample", top_k=1) == LONG_CAPTION
    capsys.readouterr()
    main(["caption", str(run), str(image), "decode=sample", "decode.top_k=1", "--json"])
    assert json.loads(capsys.readouterr().out)[0]["caption"] == LONG_CAPTION
