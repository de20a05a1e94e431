import json
import math

import pytest

from captioner.errors import UserError
from captioner.storage.files import open_atomic, remove_partial_files
from captioner.storage.json_files import MAX_JSON_DEPTH, parse_json, write_json


def test_atomic_write_keeps_the_old_content_until_it_succeeds(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), open_atomic(path):
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    with open_atomic(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"


def test_only_own_temporary_files_are_removed(tmp_path):
    user_names = {".notes.txt.partial", ".best.ckpt.1.partial", ".a.b.partial"}
    for name in user_names:
        (tmp_path / name).touch()
    with open_atomic(tmp_path / "shard[0]"):
        (temporary_name,) = {path.name for path in tmp_path.iterdir()} - user_names
    for name in (None, "shard[0]"):
        (tmp_path / temporary_name).touch()
        remove_partial_files(tmp_path, "other")
        assert (tmp_path / temporary_name).exists()
        remove_partial_files(tmp_path, name)
        assert {path.name for path in tmp_path.iterdir()} == {*user_names, "shard[0]"}


def test_non_finite_numbers_are_written_as_null(tmp_path):
    write_json(tmp_path / "a.json", {"perplexity": math.inf, "intervals": {"CIDEr": (math.nan, 0.5)}})
    assert json.loads((tmp_path / "a.json").read_text()) == {"perplexity": None, "intervals": {"CIDEr": [None, 0.5]}}


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_json_depth_is_limited(opening, closing):
    assert parse_json(opening * MAX_JSON_DEPTH + "0" + closing * MAX_JSON_DEPTH, "a.json")
    for depth in (MAX_JSON_DEPTH + 1, 5000, 1_000_000):
        with pytest.raises(UserError, match=r"a\.json is nested more than 100"):
            parse_json(opening * depth + "0" + closing * depth, "a.json")


def test_oversized_integer_is_a_user_error():
    with pytest.raises(UserError, match="not valid JSON"):
        parse_json("9" * 10_000, "a.json")
