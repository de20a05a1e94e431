"""A run that starts from a released one writes lowercase captions, on any data."""

from captioner import Captioner
from captioner.cli import main
from tests.runs import write_table


def test_a_run_on_own_data_inherits_lowercase_captions(artifacts, tmp_path):
    source = artifacts / "finished" / "transformer"
    data = write_table(tmp_path, dict.fromkeys(("train", "val"), "A red ball, in Paris."))
    main(["train", *data, f"init_from={source}", f"run_dir={tmp_path / 'run'}", "trainer.max_epochs=1"])
    vocabulary = Captioner.load(tmp_path / "run", "cpu").checkpoint.vocabulary
    assert vocabulary.decode_text(vocabulary.encode_text("A red ball, in Paris.")) == "a red ball in paris"
