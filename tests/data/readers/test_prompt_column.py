import pytest
from PIL import Image

from captioner.data.reading import read_corpus
from captioner.errors import UserError
from captioner.evaluation.result_files.staleness import hash_examples


def read_table(directory, rows, **options):
    for index, name in enumerate("abc"):
        Image.new("RGB", (8, 8), (100 * index, 0, 0)).save(directory / f"{name}.png")
    (directory / "metadata.csv").write_text("image,caption,title,split\n" + rows + "c.png,z,,test\n")
    return read_corpus({"kind": "table", "file": directory / "metadata.csv", **options}).examples


def test_one_row_sets_the_prompt_of_its_image(tmp_path):
    rows = "a.png,x,,train\na.png,y,Red {mug},train\nb.png,z,,val\n"
    examples = read_table(tmp_path, rows, prompt_column="title")
    assert [example.prompt for example in examples] == ["Red {mug}", None, None]
    assert read_corpus({"kind": "folder", "root": tmp_path, "prompt_column": "title"}).examples == examples
    assert hash_examples(examples) != hash_examples(read_table(tmp_path, rows))


def test_an_empty_prompt_column_keeps_the_digest(tmp_path):
    rows = "a.png,x,,train\nb.png,z,,val\n"
    assert hash_examples(read_table(tmp_path, rows, prompt_column="title")) == hash_examples(read_table(tmp_path, rows))


@pytest.mark.parametrize(
    ("column", "message"),
    [("title", "line 3: a.png has the prompt 'two'"), ("sku", "no column 'sku'"), ("caption", "both the prompt and")],
)
def test_invalid_prompt_columns_are_rejected(tmp_path, column, message):
    with pytest.raises(UserError, match=message):
        read_table(tmp_path, "a.png,x,one,train\na.png,y,two,train\nb.png,z,,val\n", prompt_column=column)
