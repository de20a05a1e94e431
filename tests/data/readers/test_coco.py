import hashlib
import json
import shutil

import pytest

from captioner.data.corpus import SPLITS
from captioner.data.readers import coco
from captioner.data.reading import read_corpus

TRAIN_CAPTIONS = "annotations/captions_train2017.json"


def test_the_real_sample_matches_its_annotations(shared_data_directory):
    corpus = read_corpus({"kind": "coco", "root": str(shared_data_directory / "coco")})
    assert [len(corpus.split(split)) for split in SPLITS] == [50, 25, 25]
    file = json.loads((shared_data_directory / "coco/annotations/captions_val2017.json").read_text())
    urls = {record["id"]: record["flickr_url"] for record in file["images"]}
    for example in corpus.split("val") + corpus.split("test"):
        captions = [
            " ".join(annotation["caption"].split())
            for annotation in file["annotations"]
            if annotation["image_id"] == example.id
        ]
        assert sorted(example.captions) == sorted(captions)
        flickr_id = urls[example.id].split("/")[-1].split("_")[0]
        assert example.aliases == (f"coco:{example.id}", f"flickr:{flickr_id}")


@pytest.mark.parametrize("year", [2014, 2017])
@pytest.mark.parametrize("image_prefix", ["", "images/"])
def test_directory_layouts_are_detected(dataset, year, image_prefix):
    dataset.write_coco(year, image_prefix)
    first = dataset.read_corpus("coco").examples[0]
    assert (first.id, first.split, first.aliases) == (1, "train", ("coco:1", "flickr:1000268201"))
    assert first.path.parent == dataset.root / f"{image_prefix}train{year}"
    assert first.captions == ("Caption 0 of 1.", "Caption 1 of 1.")


def test_the_documented_rule_caps_validation(dataset, monkeypatch):
    monkeypatch.setattr(coco, "_MAX_VAL_IMAGES", 3)
    dataset.write_coco(val=range(10, 20))
    ids = sorted(range(10, 20), key=lambda image: hashlib.sha256(str(image).encode()).hexdigest())
    corpus = dataset.read_corpus("coco")
    assert [{example.id for example in corpus.split(split)} for split in SPLITS] == [{1, 2, 3}, {*ids[:3]}, {*ids[3:]}]


@pytest.mark.parametrize("year", [2014, 2017])
def test_karpathy_splits_are_matched_by_id(dataset, year):
    dataset.write_coco(year)
    dataset.write_karpathy_file("coco", {1: "test", 2: "train", 4: "restval", 5: "val", 99: "train"})
    corpus = dataset.read_corpus("coco")
    assert {example.id: example.split for example in corpus.examples} == {1: "test", 2: "train", 4: "train", 5: "val"}
    assert corpus.split_source == "Karpathy's split in dataset_coco.json, with restval in train"


def test_custom_files_keep_their_ids_and_get_no_aliases(dataset):
    dataset.write_coco(train=("cat", "007", 1), val=(2, 391895), is_official=False)
    corpus = dataset.read_corpus("coco")
    assert [example.id for example in corpus.split("train")] == [1, "007", "cat"]
    assert corpus.split("train")[2].captions[0] == "Caption 0 of cat."
    assert not any(example.aliases for example in corpus.examples)


def test_year_is_required_only_if_both_releases_have_images(dataset):
    dataset.write_coco(2014)
    dataset.write_coco(2017)
    assert "data.year=2014" in dataset.capture_error("coco")
    assert "2014 or 2017" in dataset.capture_error("coco", year=2015)
    assert dataset.read_corpus("coco", year=2014).name == "coco2014"
    shutil.rmtree(dataset.root / "train2014")
    assert dataset.read_corpus("coco").name == "coco2017"


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda file: file.pop("annotations"), "has no 'annotations'"),
        (lambda file: file["images"][1].pop("file_name"), "images[1] has no 'file_name'"),
        (lambda file: file["annotations"][2].update(caption=None), "annotations[2] has None as its 'caption'"),
        (lambda file: file["annotations"][2].update(image_id="2"), "annotations[2] is for the unknown image '2'"),
        (lambda file: file["images"].append(file["images"][0]), "1 (in train and train)"),
        (lambda file: file["images"][1].update(file_name="000000000001.jpg"), "image files occur more than once"),
        (lambda file: file.update(annotations=file["annotations"][2:]), "1.jpg: it has no caption"),
    ],
)
def test_invalid_records_are_reported(dataset, mutate, message):
    dataset.write_coco()
    dataset.update_json(TRAIN_CAPTIONS, mutate)
    assert message in dataset.capture_error("coco")


def test_an_id_in_both_files_is_rejected(dataset):
    dataset.write_coco(train=(1, 2), val=(2, 3))
    assert "ids occur more than once" in dataset.capture_error("coco")
