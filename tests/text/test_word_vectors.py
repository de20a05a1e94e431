"""Pretrained word vectors: their files, and the embedding that they initialize."""

import numpy as np
import pytest
import torch

from captioner import Captioner, UserError
from captioner.text.word_vectors import read_word_vectors
from tests.runs import run_training


@pytest.mark.parametrize(
    "text", ["dog 1 2\ncat 3 4\n", "\ufeff3 2\r\nDog 9 9 \r\ndog 1 2 \r\n\r\nCAT\t3 4\r\ndog at.home 7 7\r\nfox 5 6"]
)
def test_word_vector_files_are_read_in_their_common_formats(tmp_path, text):
    (tmp_path / "v.txt").write_bytes(text.encode())
    actual = read_word_vectors(tmp_path / "v.txt", ["dog", "cat", "eel"], 2)
    assert {word: vector.tolist() for word, vector in actual.items()} == {"dog": [1, 2], "cat": [3, 4]}
    with pytest.raises(UserError, match=r"line \d.*model.word_width"):
        read_word_vectors(tmp_path / "v.txt", ["dog"], 3)


@pytest.mark.parametrize("frozen", [True, False])
def test_word_vectors_initialize_the_embedding(tmp_path, frozen):
    vectors = np.random.default_rng(0).normal(size=(2, 32))
    lines = [f"{word} {' '.join(map(str, row))}" for word, row in zip(("red", "blue"), vectors, strict=True)]
    (tmp_path / "vectors.txt").write_text("\n".join(lines))
    overrides = [f"model.word_vectors={tmp_path / 'vectors.txt'}", f"model.freeze_word_vectors={frozen}"]
    captioner = Captioner.load(run_training(tmp_path / "run", *overrides))
    learned = captioner.model.generator.embedding.weight[captioner.checkpoint.vocabulary.encode(["red", "blue"])[:2]]
    similarity = torch.cosine_similarity(learned.double(), torch.from_numpy(vectors))
    assert (similarity > 0.9).all()
    assert (similarity > 1 - 1e-9).all() == frozen
