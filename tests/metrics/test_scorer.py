from itertools import islice

import pytest

from captioner.errors import UserError
from captioner.metrics.scorer import MIN_RELIABLE_IMAGE_COUNT, CaptionScorer
from captioner.metrics.table import format_table
from tests.metrics.oracle import (
    compute_coco_scores,
    needs_java,
    read_coco_captions,
    read_flickr_captions,
    tokenize_with_java,
)


@needs_java
@pytest.mark.parametrize("read_captions", [read_coco_captions, read_flickr_captions])
def test_raw_real_captions_equal_the_oracle(shared_data_directory, read_captions):
    images = {}
    for image, text in read_captions(shared_data_directory):
        images.setdefault(image, []).append(text)
    images = dict(islice(images.items(), 500))
    lines = iter(tokenize_with_java([text for texts in images.values() for text in texts]))
    tokenized = [list(islice(lines, len(texts))) for texts in images.values()]
    expected, _ = compute_coco_scores([texts[1:] for texts in tokenized], [texts[0] for texts in tokenized])

    scorer = CaptionScorer({image: texts[1:] for image, texts in images.items()})
    scores = scorer.score({image: texts[0] for image, texts in reversed(images.items())})
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("image_count", "note"),
    [(1, "always 0"), (MIN_RELIABLE_IMAGE_COUNT - 1, "too few"), (MIN_RELIABLE_IMAGE_COUNT, None)],
)
def test_small_sets_get_a_note(image_count, note):
    notes = CaptionScorer({image: ["a dog"] for image in range(image_count)}).notes
    assert [note in text for text in notes] == ([True] if note else [])


def test_empty_references_get_a_note():
    assert "no words: 1" in CaptionScorer({1: ["a dog", "..."]}).notes[-1]


def test_the_signature_describes_the_references():
    assert "|images:2|refs:1-2|" in CaptionScorer({1: ["a"], "b": ["a", "b"]}).signature


@pytest.mark.parametrize("predictions", [{}, {1: "a", 2: "b"}, {"1": "a"}])
def test_predictions_must_cover_exactly_the_references(predictions):
    with pytest.raises(ValueError, match="not both"):
        CaptionScorer({1: ["a dog"]}).score(predictions)


@pytest.mark.parametrize(("references", "error"), [({}, UserError), ({1: []}, UserError), ({1: "a dog"}, TypeError)])
def test_invalid_references_are_rejected(references, error):
    with pytest.raises(error):
        CaptionScorer(references)


def test_table_aligns_names_of_any_length():
    assert format_table({"Bleu_4": 0.30004, "perplexity": 12.5, "images": 1000}).splitlines() == [
        "metric        value",
        "Bleu_4       0.3000",
        "perplexity  12.5000",
        "images         1000",
    ]
