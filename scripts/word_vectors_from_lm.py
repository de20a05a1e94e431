"""Write word vectors for a run's vocabulary in GloVe's format, from a language model's input embedding.

    python scripts/word_vectors_from_lm.py RUN FILE

A word's vector is the mean over its tokens, reduced to the run's width by principal components.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

from captioner.checkpoints.checkpoint import Checkpoint

MODEL = "distilbert/distilgpt2"


def main(run: str, output_path: str) -> None:
    checkpoint = Checkpoint.load(Path(run))
    words, width = checkpoint.vocabulary.words, checkpoint.settings.model.word_width
    embedding = AutoModel.from_pretrained(MODEL).get_input_embeddings().weight.detach()
    tokens = AutoTokenizer.from_pretrained(MODEL)([f" {word}" for word in words]).input_ids
    vectors = torch.stack([embedding[ids].mean(0) for ids in tokens])
    left_vectors, singular_values, _ = torch.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    rows = zip(words, (left_vectors * singular_values)[:, :width].tolist(), strict=True)
    Path(output_path).write_text(
        "".join(f"{word} {' '.join(f'{x:.4f}' for x in row)}\n" for word, row in rows), "utf-8"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
