"""Contract tests for every option of `data`."""

import json
from pathlib import Path

import pytest
import yaml

from captioner.data.corpus import SPLITS
from captioner.data.reading import read_corpus
from captioner.errors import UserError
from captioner.registry import get_factories

CONFIGS = {
    path.stem: yaml.safe_load(path.read_text()) for path in Path(__file__).parents[2].glob("configs/data/*.yaml")
}
FILE_READERS = sorted(name for name, config in CONFIGS.items() if "root" in config)


def prepare_spec(dataset, name):
    if name not in FILE_READERS:
        return CONFIGS[name] | {"train": 4, "val": 2, "test": 2}
    options = getattr(dataset, f"write_{name}")()
    return CONFIGS[name] | {"root": str(dataset.root)} | (options if isinstance(options, dict) else {})


def test_every_reader_has_a_config():
    assert {"flickr8k", "flickr30k", "coco", "karpathy"} <= set(FILE_READERS)
    assert {config["kind"] for config in CONFIGS.values()} == set(get_factories("data"))


@pytest.mark.parametrize("name", sorted(CONFIGS))
def test_a_reader_returns_a_normalized_corpus(dataset, name, capsys):
    spec = prepare_spec(dataset, name)
    corpus = read_corpus(spec)
    assert capsys.readouterr().out == ""
    assert spec["exclude"] is None
    assert all(corpus.split(split) for split in SPLITS)
    assert corpus.split_source
    assert "/" not in corpus.split_source
    for example in corpus.examples:
        assert example.path.is_absolute()
        assert example.aliases
        assert all(caption.split(" ") == caption.split() for caption in example.captions)
    exclusion_file = dataset.write_file("exclude.txt", str(corpus.examples[0].id))
    assert read_corpus(spec | {"exclude": str(exclusion_file)}).examples == corpus.examples[1:]


@pytest.mark.parametrize("name", FILE_READERS)
def test_row_order_line_endings_and_byte_order_marks_do_not_affect_the_corpus(dataset, name):
    spec = prepare_spec(dataset, name)
    expected = read_corpus(spec)
    for path in dataset.root.rglob("*"):
        if path.suffix == ".json":
            content = json.loads(path.read_text())
            text = json.dumps(
                {key: value[::-1] if isinstance(value, list) else value for key, value in content.items()}, indent=1
            )
        elif path.suffix in (".txt", ".token"):
            text = " \n\n".join(reversed(path.read_text().split("\n")))
        elif path.suffix == ".csv":
            header, *rows = path.read_text().split("\n")
            text = "\n".join([header, *reversed(rows)])
        else:
            continue
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_corpus(spec) == expected


@pytest.mark.parametrize("name", FILE_READERS)
def test_faulty_images_are_reported_together_and_can_be_excluded(dataset, name):
    spec = prepare_spec(dataset, name)
    examples = read_corpus(spec).examples
    faulty_paths = [examples[0].path, examples[-1].path]
    faulty_paths[0].write_text("<html>")
    if name == "folder":  # This reader lists the files, so it would not report a deleted one.
        faulty_paths[1].write_text("")
    else:
        faulty_paths[1].unlink()
    with pytest.raises(UserError, match=f"2 of the {len(examples)}") as error:
        read_corpus(spec)
    assert all(str(path) in str(error.value) for path in faulty_paths)
    exclusion_file = dataset.write_file("exclude.txt", "\n".join(map(str, faulty_paths)))
    assert read_corpus(spec | {"exclude": str(exclusion_file)}).examples == examples[1:-1]
    corpus = read_corpus(spec | {"skip_bad": True})
    assert (corpus.examples, corpus.skipped) == (examples[1:-1], 2)


@pytest.mark.parametrize("name", sorted({*FILE_READERS} - {"table", "folder"}))
def test_an_invalid_root_is_reported(dataset, name):
    assert f"{dataset.root} does not exist. Set data.root" in dataset.capture_error(name)
    dataset.root.mkdir()
    assert "Unpack" in dataset.capture_error(name)
