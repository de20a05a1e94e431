"""Lists of captions in one cell, flagged annotations, and deeply nested JSON."""

import csv
import json
import random

import numpy as np
import pytest

from captioner.data.readers.columns import ColumnNames
from captioner.data.readers.list_cells import parse_list_cell
from captioner.data.readers.table_file import read_table_file
from captioner.errors import UserError


def read_captions(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return [row.captions for row in read_table_file(path, ColumnNames())]


@pytest.mark.parametrize(
    "serialize", [json.dumps, repr, lambda items: repr(tuple(items)), lambda items: str(np.array(items))]
)
def test_serialized_lists_round_trip(tmp_path, serialize):
    generator = random.Random(0)
    symbols = "'\",[]\\é狗"
    expected = [
        tuple(f"a{generator.choice(symbols)} {'b' * 30}" for _ in range(generator.randint(1, 5))) for _ in range(100)
    ]
    rows = [(f"{index}.jpg", serialize(list(captions))) for index, captions in enumerate(expected)]
    assert read_captions(tmp_path / "t.csv", [("filename", "raw"), *rows]) == expected


@pytest.mark.parametrize("text", ["[Untitled]", "[1] a dog", '["Stop" sign] by a road', "('Tis) a cat", '("Hi")'])
def test_bracketed_text_is_one_caption(text):
    assert parse_list_cell(text) == [text]


@pytest.mark.parametrize("cell", ['["a dog", "a ca', "['a dog', nan]", '[{"raw": "a dog"}]', "[" * 100_000])
def test_a_malformed_list_is_rejected_by_line(tmp_path, cell):
    with pytest.raises(UserError, match=r"line 2: .* not a complete list of strings"):
        read_captions(tmp_path / "t.csv", [("image", "caption"), ("a.jpg", cell)])


def test_flagged_rows_of_a_table_are_dropped(tmp_path):
    rows = [("a.jpg", "kept", "False", "0"), ("a.jpg", "canned", "TRUE", ""), ("b.jpg", "spam", "", "1")]
    assert read_captions(tmp_path / "t.csv", [("image", "caption", "is_precanned", "is_rejected"), *rows]) == [
        ("kept",)
    ]


def test_flagged_coco_annotations_are_not_trained_on(dataset):
    def set_flags(content):
        for annotation, flag in zip(content["annotations"], ("is_rejected", *["is_precanned"] * 2), strict=False):
            annotation[flag] = True

    dataset.write_coco()
    dataset.update_json("annotations/captions_train2017.json", set_flags)
    assert {example.id: len(example.captions) for example in dataset.read_corpus("coco").split("train")} == {2: 1, 3: 2}


@pytest.mark.parametrize("depth", [900, 20_000, 1_000_000])
@pytest.mark.parametrize(
    ("kind", "name", "template"),
    [
        ("table", "t.jsonl", '{"image": "a.jpg", "caption": X}'),
        ("table", "t.json", '[{"image": X, "caption": "a"}]'),
        ("karpathy", "dataset_x.json", '{"images": [{"filename": X}]}'),
    ],
)
def test_deeply_nested_json_gives_a_short_message(dataset, kind, name, template, depth):
    path = dataset.write_file(name, template.replace("X", "[" * depth + "]" * depth))
    assert len(dataset.capture_error(kind, file=str(path)).replace(str(path), "")) < 400
