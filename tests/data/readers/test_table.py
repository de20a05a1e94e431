import csv
import io
import json
import random

import pytest

from captioner.data.readers.columns import ColumnNames
from captioner.data.readers.table_file import read_table_file

PLAIN_CSV = 'image,caption\na.jpg,"A dog, wet"\na.jpg,007\nsub/é.jpg,"Says ""café"""\nc.jpg,NaN\n'
EXPECTED = {"a.jpg": ("A dog, wet", "007"), "sub/é.jpg": ('Says "café"',), "c.jpg": ("NaN",)}


@pytest.fixture
def write_table(dataset):
    for name in EXPECTED:
        dataset.write_file(name)

    def write_content(content, name="table.csv"):
        (dataset.root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(dataset.root / name)

    return write_content


def get_captions(corpus):
    return {example.id: example.captions for example in corpus.examples}


@pytest.mark.parametrize(
    "content",
    [
        PLAIN_CSV,
        PLAIN_CSV.encode("utf-8-sig"),
        PLAIN_CSV.encode("utf-16"),
        PLAIN_CSV.replace("\n", "\r\n"),
        PLAIN_CSV.replace("\n", "\r"),
        PLAIN_CSV.replace(",", ";").replace("dog;", "dog,"),
        PLAIN_CSV.replace(",", "\t").replace("dog\t", "dog,"),
        PLAIN_CSV.replace(",", ", ").replace("\n", " \n"),
        PLAIN_CSV.replace("dog, wet", "dog,\r\nwet"),
        PLAIN_CSV.replace("\n", ",,\n\n,,\n"),
        'sep=,\nMy photos; 2024, "best\nCaption\n\n' + PLAIN_CSV,
        PLAIN_CSV.replace("image,caption", " File Name , TEXT "),
        PLAIN_CSV.replace("c.jpg", "image,caption\nc.jpg"),
        PLAIN_CSV.replace("sub/", ".\\sub\\"),
        PLAIN_CSV.replace("sub/", "C:\\Users\\me\\sub\\").replace("c.jpg", "/home/else/c.jpg"),
        PLAIN_CSV.replace("c.jpg", "../root/c.jpg"),
        PLAIN_CSV.replace("é", "e\u0301"),
        PLAIN_CSV.replace("a.jpg,007", "A.JPG,007").replace("c.jpg", "c"),
        ',id,path,caption_1,Caption 2\n0,7,a.jpg,"A dog, wet",007\n1,8,sub/é.jpg,,Says "café"\n2,9,c.jpg,NaN\n',
    ],
)
def test_encodings_and_dialects_give_the_same_captions(dataset, write_table, content):
    assert get_captions(dataset.read_corpus("table", file=write_table(content))) == EXPECTED


@pytest.mark.parametrize("name", ["table.jsonl", "table.json"])
def test_json_captions_are_text_or_lists_of_it(dataset, write_table, name):
    rows = [
        '{"Image": "a.jpg", "captions": ["one", "two"]}',
        '{"Image": "c.jpg", "captions": 1.50}',
        '{"Image": "c.jpg", "captions": NaN}',
        '{"Image": "sub/é.jpg", "captions": "null", "size": [1, 2]}',
    ]
    file = write_table("\n".join(rows) if name == "table.jsonl" else f"[{','.join(rows)}]", name)
    assert get_captions(dataset.read_corpus("table", file=file)) == {
        "a.jpg": ("one", "two"),
        "c.jpg": ("1.50",),
        "sub/é.jpg": ("null",),
    }


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_csv_writer_output_round_trips(tmp_path, delimiter):
    generator = random.Random(0)
    rows = [
        (f"{index}.jpg", "x" + "".join(generator.choices(" ,;\t|\"'\n\\é#=", k=6))[:: (-1) ** index])
        for index in range(300)
    ]
    rows += [(name, text[::-1]) for name, text in rows]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("image", "caption"), *rows])
    (tmp_path / "t.csv").write_text(text.getvalue(), newline="")
    actual = [(row.image, *row.captions) for row in read_table_file(tmp_path / "t.csv", ColumnNames())]
    assert actual == [(name, " ".join(text.split())) for name, text in rows]


def test_unbalanced_quotes_in_a_tsv_are_literal(dataset, write_table):
    file = write_table('image\tcaption\na.jpg\t"Unclosed\nc.jpg\tA 12"\nsub/é.jpg\tx\n')
    assert get_captions(dataset.read_corpus("table", file=file)) == {
        "a.jpg": ('"Unclosed',),
        "c.jpg": ('A 12"',),
        "sub/é.jpg": ("x",),
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,caption\na.jpg,A dog, wet\n", "line 2: the header has 2 cells, and this row 3"),
        ('image,caption\na.jpg,"two\nlines"\nc.jpg\n', "line 4: the header has 2 cells, and this row 1"),
        ('image,caption\na.jpg,"Open\nc.jpg,A 12"\n', "line 2: a quote that opens here"),
        ('image,caption\na.jpg,ok\nc.jpg,"Open\n', "line 3: a quote is misplaced"),
        ("image,caption\na.jpg,ok\n,Whose?\n", "line 3: it names no image"),
        ("a.jpg,A dog\n", "line 1: there is no header"),
        ("Title\nBild,Text\na.jpg,x\n", "line 2: there is no image column among 'Bild', 'Text'"),
        ("image,text,comment\na.jpg,x,y\n", "could be 'text' or 'comment'. Set data.caption_column"),
        ("image,caption,split\na.jpg,x,fold1\n", "line 2: the split 'fold1'"),
        ("image,caption,split\na.jpg,x,train\na.jpg,y,test\n", "line 3: a.jpg is in test, and earlier in train"),
        ("image,caption,split\na.jpg,x,train\nc.jpg,y,\n", "line 3: it has no split"),
        (PLAIN_CSV.encode("cp1252"), "not UTF-8 text (line 4)"),
        ("image,caption\nx.jpg,a\ny.jpg,b\nz.jpg,c\n", "All 3 image files"),
        ("image,caption\na.jpg,x\n", "Too few images"),
        ("image,caption\n", "has no rows"),
        ("", "is empty"),
        (PLAIN_CSV + "x" * 300 + ".jpg,a\n", "the file is missing"),
        (PLAIN_CSV.replace("NaN", " "), "c.jpg: it has no caption"),
        (PLAIN_CSV.replace("NaN", "狗" * 257), "257 words, and the limit is 256"),
        (PLAIN_CSV.replace("NaN", "a" * 4001), "4,001 characters"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_errors_name_the_cause(dataset, write_table, content, message):
    assert message in dataset.capture_error("table", file=write_table(content))


def test_all_invalid_json_lines_are_reported(dataset, write_table):
    file = write_table('{"image": "a.jpg", "text": true}\n\n{"image"\n"x"\n{"image": "c.jpg", "text": "ok"}', "t.jsonl")
    message = dataset.capture_error("table", file=file)
    assert [line for line in range(1, 6) if f"line {line}:" in message] == [1, 3, 4]


def test_columns_can_be_named(dataset, write_table):
    file = write_table("Bild,text,Légende,Teil\na.jpg,x,un,Training\na.jpg,x,deux,\nc.jpg,y,trois,DEV\n")
    corpus = dataset.read_corpus("table", file=file, image_column="bild", caption_column="légende", split_column="Teil")
    assert [(example.captions, example.split) for example in corpus.examples] == [
        (("un", "deux"), "train"),
        (("trois",), "val"),
    ]
    assert "no column 'fold'" in dataset.capture_error("table", file=file, image_column="bild", split_column="fold")


def test_val_is_taken_from_train_where_the_table_has_none(dataset, write_table):
    rows = [
        {"image": name, "text": "x", "split": split}
        for name, split in zip(EXPECTED, ["train", "train", "test"], strict=True)
    ]
    corpus = dataset.read_corpus("table", file=write_table(json.dumps(rows), "t.json"))
    assert [example.split for example in corpus.examples] == ["train", "val", "test"]
    assert corpus.examples[2].id == "c.jpg"


def test_names_may_be_relative_to_the_table(dataset):
    for name in "abc":
        dataset.write_file(f"photos/{name}.jpg")
    file = dataset.write_file("t.csv", "image,caption\n" + "".join(f"photos/{name}.jpg,x\n" for name in "abc"))
    assert set(get_captions(dataset.read_corpus("table", file=file, root=dataset.root / "photos"))) == {
        "a.jpg",
        "b.jpg",
        "c.jpg",
    }


def test_a_modified_image_is_verified_again(dataset, write_table):
    file = write_table(PLAIN_CSV)
    dataset.read_corpus("table", file=file, verify=True)
    dataset.write_file("c.jpg", "<html>")
    assert "c.jpg: it is not one of" in dataset.capture_error("table", file=file, verify=True)
