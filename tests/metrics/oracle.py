"""Wrappers around pycocoevalcap, the reference implementation of the metrics, and readers of real captions."""

import json
import shutil

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

needs_java = pytest.mark.skipif(shutil.which("java") is None, reason="coco-caption's tokenizer needs Java")


def tokenize_with_java(texts):
    """Return the tokens of each of `texts`, joined by spaces.

    Java reads all texts as one document: a line break in one shifts the rest, and the start of the next one decides
    whether a final lone letter keeps its full stop. So breaks are removed, and a typical caption follows the last.
    """
    records = [{"caption": " ".join(text.splitlines())} for text in [*texts, "A dog"]]
    lines = PTBTokenizer().tokenize({0: records})[0]
    assert len(lines) == len(records)
    return lines[:-1]


def compute_coco_scores(references, captions):
    """Return the corpus and per-image scores. Each caption and reference is tokens joined by spaces."""
    arguments = dict(enumerate(references)), {image: [caption] for image, caption in enumerate(captions)}
    names = [f"Bleu_{n}" for n in range(1, 5)]
    bleu_scores = Bleu(4).compute_score(*arguments, verbose=0)
    corpus, per_image = (dict(zip(names, scores, strict=True)) for scores in bleu_scores)
    for name, metric in (("ROUGE_L", Rouge()), ("CIDEr", Cider())):
        corpus[name], per_image[name] = metric.compute_score(*arguments)
    return corpus, per_image


def read_coco_captions(data_directory):
    """Return the (image id, caption) pairs in file order."""
    content = json.loads((data_directory / "coco-text" / "captions_val2017.json").read_text(encoding="utf-8"))
    return [(record["image_id"], record["caption"]) for record in content["annotations"]]


def read_flickr_captions(data_directory):
    lines = (data_directory / "flickr8k" / "Flickr8k.token.txt").read_text(encoding="utf-8").splitlines()
    return [(name.split("#")[0], caption) for name, caption in (line.split("\t") for line in lines)]
