import hashlib

import pytest

from captioner.data.corpus import SPLITS
from captioner.data.readers.token_file import read_token_file
from captioner.data.reading import read_corpus


def test_real_flickr8k(shared_data_directory):
    corpus = read_corpus({"kind": "flickr8k", "root": str(shared_data_directory / "flickr8k")})
    assert [len(corpus.split(split)) for split in SPLITS] == [6000, 1000, 1000]
    assert {len(example.captions) for example in corpus.examples} == {5}
    assert all(example.aliases == (f"flickr:{example.id.split('_')[0]}",) for example in corpus.examples)


@pytest.mark.parametrize(
    ("text_prefix", "image_directory"),
    [("", "Flicker8k_Dataset"), ("Flickr8k_text/", "Flickr8k_Dataset/Flicker8k_Dataset")],
)
def test_flickr8k_reads_the_listed_images_only(dataset, text_prefix, image_directory):
    names = dataset.write_flickr8k(text_prefix, image_directory)
    examples = dataset.read_corpus("flickr8k").examples
    assert {example.id: example.split for example in examples} == dict(
        zip(names[:4], ["train", "train", "val", "test"], strict=True)
    )
    assert examples[0].captions == (f"Caption 0 of {names[0]} .", f"Caption 1 of {names[0]} .")


def test_an_image_in_two_lists_is_rejected(dataset):
    names = dataset.write_flickr8k()
    dataset.write_file("Flickr_8k.testImages.txt", names[0])
    assert f"{names[0]} (in train and test)" in dataset.capture_error("flickr8k")


def test_a_listed_image_with_no_captions_is_rejected(dataset):
    dataset.write_flickr8k()
    dataset.write_file("Flickr_8k.testImages.txt", "\nother.jpg")
    assert "line 2: 'other.jpg'" in dataset.capture_error("flickr8k")


@pytest.mark.parametrize("name", ["Flickr_8k.devImages.txt", "Flickr8k.token.txt"])
def test_an_empty_file_is_rejected(dataset, name):
    dataset.write_flickr8k()
    dataset.write_file(name, "\n")
    assert f"{name} is empty" in dataset.capture_error("flickr8k")


def test_invalid_rows_are_reported_by_line(dataset):
    dataset.write_flickr30k()
    dataset.write_file(
        "results_20130124.token", "a.jpg#0\tFine\n\na.jpg\tNo number\na.jpg#1\t\na.jpg#0\tAgain\nb.jpg#0\tA\tB\n"
    )
    message = dataset.capture_error("flickr30k")
    assert [line for line in range(1, 7) if f"line {line}:" in message] == [3, 4, 5, 6]


def test_only_whitespace_is_normalized_in_captions(dataset):
    dataset.write_file("flickr30k-images/1.jpg")
    dataset.write_file("results_20130124.token", '1.jpg#10\t"Café"\u2028#2   wins\n1.jpg#9\tFirst\n')
    (example,) = dataset.read_corpus("flickr30k").examples
    assert example.captions == ("First", '"Café" #2 wins')
    assert example.aliases == ()


def test_flickr30k_follows_the_documented_rule(dataset):
    names = sorted(dataset.write_flickr30k(), key=lambda name: hashlib.sha256(name.encode()).hexdigest())
    corpus = dataset.read_corpus("flickr30k")
    assert [{example.id for example in corpus.split(split)} for split in SPLITS] == [
        {*names[4:]},
        {*names[:2]},
        {*names[2:4]},
    ]
    assert "not Karpathy's" in corpus.split_source


def test_flickr30k_takes_splits_but_not_captions_from_karpathy(dataset):
    names = dataset.write_flickr30k()
    splits = {names[0]: "test", names[1]: "train", names[2]: "val"}
    dataset.write_karpathy_file("flickr30k", splits)
    corpus = dataset.read_corpus("flickr30k")
    assert {example.id: example.split for example in corpus.examples} == splits
    assert corpus.examples[0].captions[0] == f"Caption 0 of {names[1]} ."
    assert corpus.split_source == "Karpathy's split in dataset_flickr30k.json"


def test_a_split_file_for_other_images_is_rejected(dataset):
    dataset.write_flickr30k()
    dataset.write_karpathy_file("flickr30k", {"other.jpg": "train"})
    assert "names none of the images" in dataset.capture_error("flickr30k")


def test_kaggles_real_flickr8k_has_the_official_captions(shared_data_directory, tmp_path):
    (tmp_path / "captions.txt").symlink_to(shared_data_directory / "flickr8k-kaggle/captions.txt")
    (tmp_path / "Images").symlink_to(shared_data_directory / "flickr8k/Flicker8k_Dataset")
    kaggle = read_corpus({"kind": "flickr8k", "root": str(tmp_path)})
    official = read_token_file(shared_data_directory / "flickr8k/Flickr8k.token.txt")
    del official["2258277193_586949ec62.jpg.1"]
    assert {example.id: example.captions for example in kaggle.examples} == official
    assert "seed 0" in kaggle.split_source


def test_kaggles_flickr8k_uses_the_official_lists_if_present(dataset):
    names = dataset.write_flickr8k(image_directory="Images")
    official = dataset.read_corpus("flickr8k")
    (dataset.root / "Flickr8k.token.txt").unlink()
    rows = [f"{name},Caption {index} of {name} .\n" for name in names for index in range(2)]
    dataset.write_file("captions.txt", "image,caption\n" + "".join(rows))
    assert dataset.read_corpus("flickr8k") == official


def test_kaggles_flickr30k_loads_with_its_malformed_row_and_unbalanced_quotes(dataset):
    rows = ['1.jpg| 0| " Stop " , it says .', "1.jpg| 1   A dog runs .", '2.jpg| 0| " Unclosed', '3.jpg| 0| 12 "']
    dataset.write_file("flickr30k_images/results.csv", "\n".join(["image_name| comment_number| comment", *rows]))
    for number in (1, 2, 3):
        dataset.write_file(f"flickr30k_images/flickr30k_images/{number}.jpg")
    assert {example.id: example.captions for example in dataset.read_corpus("flickr30k").examples} == {
        "1.jpg": ('" Stop " , it says .', "A dog runs ."),
        "2.jpg": ('" Unclosed',),
        "3.jpg": ('12 "',),
    }
