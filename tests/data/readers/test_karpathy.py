import pytest

from captioner.data.reading import read_corpus
from captioner.errors import UserError


def test_real_file_agrees_with_the_official_flickr8k(shared_data_directory):
    spec = {"kind": "karpathy", "root": str(shared_data_directory / "karpathy")}
    with pytest.raises(UserError) as error:
        read_corpus(spec)
    assert str(error.value).endswith(f"data.images={shared_data_directory / 'flickr8k'}")
    corpus = read_corpus(spec | {"images": str(shared_data_directory / "flickr8k")})
    assert len(corpus.examples) == 1807
    assert set(corpus.examples) <= set(
        read_corpus({"kind": "flickr8k", "root": str(shared_data_directory / "flickr8k")}).examples
    )


@pytest.mark.parametrize("image_prefix", ["", "images/"])
def test_coco_has_its_ids_raw_sentences_and_restval(dataset, image_prefix):
    dataset.write_coco(2014, image_prefix)
    dataset.write_karpathy_file("coco", {1: "train", 4: "restval", 5: "val", 6: "test"})
    examples = dataset.read_corpus("karpathy").examples
    assert {example.id: example.split for example in examples} == {1: "train", 4: "train", 5: "val", 6: "test"}
    assert examples[1].path == dataset.root / f"{image_prefix}val2014/COCO_val2014_000000000004.jpg"
    assert (examples[1].captions, examples[1].aliases) == (("A Dog, raw.",), ("coco:4",))


def test_one_of_several_files_is_chosen_by_file_or_root(dataset):
    dataset.write_karpathy()
    expected = dataset.read_corpus("karpathy")
    dataset.write_karpathy_file("coco", {1: "train"})
    file = dataset.root / "dataset_flickr30k.json"
    assert f"data.file={file}" in dataset.capture_error("karpathy")
    assert dataset.read_corpus("karpathy", file=str(file)) == expected
    assert dataset.read_corpus("karpathy", root=str(file)) == expected


def test_custom_images_are_located_by_override_and_get_no_aliases(dataset):
    dataset.write_karpathy_file("custom", {"123456.jpg": "train"})
    image = dataset.write_file("elsewhere/123456.jpg")
    assert "data.images=DIRECTORY" in dataset.capture_error("karpathy")
    (example,) = dataset.read_corpus("karpathy", images=str(image.parent)).examples
    assert (example.path, example.aliases) == (image, ())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"split": "dev"}, "images[1] is in the unknown split 'dev'"),
        ({"sentences": [{"tokens": ["a"]}]}, "images[1] has a sentence that has no 'raw'"),
        ({"cocoid": None}, "images[1] has None as its 'cocoid'"),
    ],
)
def test_invalid_records_are_reported(dataset, fields, message):
    dataset.write_karpathy()
    dataset.update_json("dataset_flickr30k.json", lambda file: file["images"][1].update(fields))
    assert message in dataset.capture_error("karpathy")


@pytest.mark.parametrize("kind", ["karpathy", "flickr30k"])
def test_an_image_in_two_splits_is_rejected(dataset, kind):
    dataset.write_karpathy()
    dataset.update_json(
        "dataset_flickr30k.json", lambda file: file["images"].append(file["images"][0] | {"split": "test"})
    )
    assert "1000268200.jpg" in dataset.capture_error(kind)
