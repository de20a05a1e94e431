import json

import pytest
import torch
from PIL import Image

from captioner.errors import UserError
from captioner.grounding.instances import _find_mentions
from captioner.grounding.phrases import SentenceAlignment
from captioner.grounding.scores import compute_grounding_outcomes, pool_outcomes
from captioner.grounding.sources import read_ground_truth

SENTENCES = """[/EN#1/people/other Two men] stand by [/EN#2/vehicles a red car] in [/EN#3/scene the street] .

[/EN#0/notvisual Someone] washes [/EN#2/vehicles it]
"""
OBJECT_XML = "<object>{}<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"


def read_directory(directory):
    return read_ground_truth(str(directory), None, None, {"kind": "flickr8k"})


@pytest.mark.parametrize(("byte_order_mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_flickr30k_entities_are_parsed(tmp_path, byte_order_mark, newline):
    objects = [
        OBJECT_XML.format("<name>1</name>", 1, 11, 20, 40),
        OBJECT_XML.format("<name>1</name><name>2</name>", 31, 6, 50, 30),
        "<object><name>3</name><nobndbox>0</nobndbox><scene>1</scene></object>",
    ]
    files = {
        "test.txt": "1234567\n",
        "Sentences/1234567.txt": SENTENCES,
        "Annotations/1234567.xml": f"<annotation>{''.join(objects)}</annotation>",
        "flickr30k-images/1234567.jpg": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(byte_order_mark + text, encoding="utf-8", newline=newline)
    (image,) = read_directory(tmp_path)
    assert image.sentences == ("Two men stand by a red car in the street .", "Someone washes it")
    assert [(image.get_phrase_text(phrase), *phrase.boxes) for phrase in image.phrases] == [
        ("Two men", (0, 5, 50, 40)),
        ("a red car", (30, 5, 50, 30)),
        ("it", (30, 5, 50, 30)),
    ]
    assert image.aliases == ("flickr:1234567",)


def test_coco_category_names_match_plurals_synonyms_and_longest_name():
    boxes = {"hot dog": [(0, 0, 1, 1)], "dog": [(1, 1, 2, 2)], "person": [(2, 2, 3, 3), (3, 3, 4, 4)]}
    mentions = _find_mentions(["Two Men feed hot dogs to a dog."], boxes)
    assert [(mention.start, mention.end, list(mention.boxes)) for mention in mentions] == [
        (1, 2, boxes["person"]),
        (3, 5, boxes["hot dog"]),
        (7, 8, boxes["dog"]),
    ]


@pytest.mark.parametrize("invalid_field", [{"end": 9}, {"box": [5, 5, 2, 9]}, {"sentence": -1}, {"box": None}])
def test_invalid_phrase_error_names_entry_index(tmp_path, invalid_field):
    phrase = {"sentence": 0, "start": 0, "end": 1, "box": [0, 0, 5, 5]}
    entries = [{"image": "a.jpg", "sentences": ["a b"], "phrases": [phrase | fields]} for fields in ({}, invalid_field)]
    (tmp_path / "phrases.json").write_text(json.dumps(entries))
    with pytest.raises(UserError, match="Entry 1 of"):
        read_directory(tmp_path)


def test_real_samples_reproduce_whole_image_baselines(shared_data_directory):
    images = read_directory(shared_data_directory / "entities")
    constant_alignments = [SentenceAlignment(torch.zeros(99, 1), [0] * 99)] * 5
    outcomes = [
        compute_grounding_outcomes(image, [(0.0, 0.0, *Image.open(image.path).size)], constant_alignments, [0])
        for image in images
    ]
    scores, _ = pool_outcomes(outcomes)
    assert sum(len(image.phrases) for image in images) == 509
    assert (round(scores["pointing_centre"], 3), round(scores["recall_whole_image"], 3)) == (0.611, 0.253)
    assert len(read_directory(shared_data_directory / "coco")) > 30
