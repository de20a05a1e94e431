import gzip
import os
import shutil

import pytest
from pycocoevalcap.meteor.meteor import Meteor

from captioner.errors import UserError
from captioner.metrics import meteor
from captioner.metrics.meteor import compute_meteor, require_meteor
from captioner.text.tokenizer import tokenize
from tests.metrics.oracle import needs_java


@pytest.fixture
def mock_java(tmp_path, monkeypatch):
    """Return a function that installs a shell script as the first `java` on the PATH."""

    def install_script(script):
        (tmp_path / "java").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "java").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    return install_script


@needs_java
def test_score_equals_the_oracle(mock_java, tmp_path):
    # Loading the real paraphrase table takes most of METEOR's time, so both implementations get a one-entry table.
    table = tmp_path / "paraphrases.gz"
    table.write_bytes(gzip.compress(b"0.5\nsand\nthe beach\n"))
    mock_java(f'exec "{shutil.which("java")}" -XX:TieredStopAtLevel=1 "$@" -a "{table}"')
    predictions = {1: "Dogs are running on\nthe sand.", "b": "a cat ||| sleeps", 3: "", 4: "The man's café"}
    references = {
        4: ["A man's big café.", "..."],
        1: ["A dog runs on the beach", "Two dogs ||| play\r\noutside"],
        "b": ["A kitten is asleep.", "The cat sleeps"],
        3: ["A red car"],
    }
    expected, _ = Meteor().compute_score(
        {image: [" ".join(tokenize(text)) for text in texts] for image, texts in references.items()},
        {image: [" ".join(tokenize(predictions[image]))] for image in references},
    )
    assert 0 < expected < 1
    assert compute_meteor(predictions, references) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo OutOfMemoryError >&2; exit 1", "OutOfMemoryError"),
        ("read line; echo 1.0 2.0; read line; exit 1", "no response"),
        ("read line; echo Error: bad request; read line; read line", "bad request"),
    ],
)
def test_a_failing_java_process_is_reported(mock_java, script, message):
    mock_java(f'case "$*" in *-version) exit 0;; esac\n{script}')
    with pytest.raises(UserError, match=message):
        compute_meteor({1: "a dog"}, {1: ["a dog"]})


def test_every_missing_dependency_is_reported(mock_java, monkeypatch, tmp_path):
    mock_java("exit 1")
    monkeypatch.setattr(meteor, "_PARAPHRASE_FILE", "data/absent.gz")
    with pytest.raises(UserError, match=r"(?s)lacks data/absent\.gz.*Java does not start"):
        require_meteor()
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    monkeypatch.setattr(meteor, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"(?s)captioner\[meteor\].*Java is not installed"):
        require_meteor()
