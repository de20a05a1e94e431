"""Splits that directory and file names assign, and paths from another machine."""

import fnmatch
import random
from collections import Counter

import pytest

from captioner.data.duplicates.regrouping import restore_previous_splits
from captioner.data.split_names import parse_split_name
from captioner.data.splits import SeededSplits


def write_table(dataset, names, header="image,caption", suffix=""):
    rows = "".join(f"{name},caption {index}{suffix}\n" for index, name in enumerate(names))
    return {"file": str(dataset.write_file("captions.csv", f"{header}\n{rows}"))}


def write_images(dataset, kind, names):
    """Write the captioned images `names`, and return the options of the reader `kind`."""
    for name in names:
        dataset.write_file(name).with_suffix(".txt").write_text("a caption")
    return write_table(dataset, names) if kind == "table" else {}


def read_splits(dataset, kind, names, **options):
    corpus = dataset.read_corpus(kind, **write_images(dataset, kind, names), **options)
    return {example.id: example.split for example in corpus.examples}


def test_names_agree_with_the_glob_patterns_of_hugging_face():
    keywords = {
        "train": ["train", "training"],
        "val": ["validation", "valid", "dev", "val"],
        "test": ["test", "testing", "eval", "evaluation"],
    }
    patterns = ["{0}", "{0}[-._ 0-9]*", "*[-._ 0-9]{0}", "*[-._ 0-9]{0}[-._ 0-9]*"]
    fragments = [*(word for words in keywords.values() for word in words), *"-._ 7+s", "2017", "images", "con"]
    generator = random.Random(0)
    for _ in range(2000):
        name = "".join(generator.choices(fragments, k=generator.randint(1, 4)))
        matches = [
            split
            for split, words in keywords.items()
            if any(fnmatch.fnmatchcase(name, pattern.format(word)) for word in words for pattern in patterns)
        ]
        assert parse_split_name(name) == (matches[0] if len(matches) == 1 else None), name


@pytest.mark.parametrize("kind", ["folder", "table"])
@pytest.mark.parametrize(
    "prefixes",
    [
        ("train/", "val/", "test/"),
        ("train2017/", "val2017/", "test2017/"),
        ("images/Train_images/", "images/my dev set/", "images/eval/"),
        ("my_test_data/train-1/", "my_test_data/val-1/", "my_test_data/test-dev2017/"),
        ("train/test_tubes/", "val/train/", "test/train_station/"),
        ("train_val/train2017/", "train_val/val2017/", "test2017/"),
        ("VizWiz_train_", "VizWiz_val_", "VizWiz_test_"),
    ],
)
def test_paths_assign_splits(dataset, kind, prefixes):
    splits = zip(prefixes, ("train", "val", "test"), strict=True)
    expected = {f"{prefix}{index}.jpg": split for prefix, split in splits for index in range(3)}
    assert read_splits(dataset, kind, expected) == expected
    assert read_splits(dataset, kind, expected, split_column="none") == SeededSplits().assign_splits(expected).by_id


@pytest.mark.parametrize("kind", ["folder", "table"])
@pytest.mark.parametrize("train_directory", ["train_images", "train_val_images"])
def test_validation_is_taken_from_the_training_directory(dataset, kind, train_directory):
    names = [f"{directory}/{index}.jpg" for directory in (train_directory, "test_images") for index in range(8)]
    splits = read_splits(dataset, kind, names)
    assert {splits[name] for name in names[:8]} == {"train", "val"}
    assert Counter(splits[name] for name in names[8:]) == {"test": 8}


@pytest.mark.parametrize("kind", ["folder", "table"])
@pytest.mark.parametrize("prefixes", [("contest/", "trains/"), ("train_station/", "beach/"), ("test_", "dog_")])
def test_subjects_are_not_splits(dataset, kind, prefixes):
    names = [f"{prefix}{index}.jpg" for prefix in prefixes for index in range(5)]
    assert read_splits(dataset, kind, names) == SeededSplits().assign_splits(names).by_id


@pytest.mark.parametrize("kind", ["folder", "table"])
def test_unassigned_images_beside_a_test_directory_are_rejected(dataset, kind):
    options = write_images(dataset, kind, ["images/a.jpg", "images/b.jpg", "test_images/c.jpg"])
    assert "c.jpg (test), and these have none" in dataset.capture_error(kind, **options)


def test_a_split_column_outranks_directories(dataset):
    names = ["train/a.jpg", "val/b.jpg"]
    write_images(dataset, "table", names)
    corpus = dataset.read_corpus("table", **write_table(dataset, names, "image,caption,split", ",test2017"))
    assert len(corpus.split("test")) == 2


def test_the_split_that_ignored_keywords_can_be_restored(dataset):
    names = [f"{directory}/{index}.jpg" for directory in ("train2017", "test2017") for index in range(5)]
    previous = restore_previous_splits(dataset.read_corpus("folder", **write_images(dataset, "folder", names)))
    assert {example.id: example.split for example in previous.examples} == SeededSplits().assign_splits(names).by_id


def test_directories_of_another_machine_assign_splits(dataset):
    write_images(dataset, "table", ["a.jpg", "b.jpg", "c.jpg"])
    options = write_table(dataset, [r"C:\dev\train\a.jpg", r"C:\dev\val\b.jpg", r"C:\dev\test\c.jpg"])
    splits = [(example.id, example.split) for example in dataset.read_corpus("table", **options).examples]
    assert splits == [("a.jpg", "train"), ("b.jpg", "val"), ("c.jpg", "test")]


@pytest.mark.parametrize("template", ["C:\\data\\{}\\p00.jpg", "/home/me/{}/p00.jpg", "\\\\server\\{}\\p00.jpg"])
def test_paths_that_differ_in_their_directory_are_never_one_image(dataset, template):
    dataset.write_file("p00.jpg")
    options = write_table(dataset, map(template.format, ("cats", "dogs"))) | {"val_share": 0, "test_share": 0}
    assert f"line 3: {template.format('dogs')} and {template.format('cats')}" in dataset.capture_error(
        "table", **options
    )
    dataset.write_file("cats/p00.jpg")
    dataset.write_file("dogs/other.jpg")
    assert "p00.jpg: the file is missing" in dataset.capture_error("table", **options)
    dataset.write_file("dogs/p00.jpg")
    captions = {example.id: example.captions for example in dataset.read_corpus("table", **options).examples}
    assert captions == {"cats/p00.jpg": ("caption 0",), "dogs/p00.jpg": ("caption 1",)}


def test_spellings_of_one_windows_path_are_one_image(dataset):
    dataset.write_file("p00.jpg")
    options = write_table(dataset, [r"C:\Data\p00.jpg", "c:/data/P00.JPG", "p00.jpg"])
    (example,) = dataset.read_corpus("table", **options, val_share=0, test_share=0).examples
    assert len(example.captions) == 3
