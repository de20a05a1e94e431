import shutil

import pytest
import torch
from tokenizers import Tokenizer
from transformers import SiglipModel

from captioner.alignment import tower
from captioner.errors import UserError
from tests.runs import create_text_tower


@pytest.fixture(autouse=True)
def use_float32(monkeypatch):
    monkeypatch.setattr(tower, "get_fast_dtype", lambda device: torch.float32)


def encode_with_new_tower(caption_words):
    return tower._FrozenTower(str(create_text_tower()), None).encode_captions(caption_words, torch.device("cpu"))


def test_rows_are_pooled_output_and_mean_word_states():
    directory = create_text_tower()
    token_ids = Tokenizer.from_file(str(directory / "tokenizer.json")).encode("a red dog").ids
    output = SiglipModel.from_pretrained(directory).text_model(torch.tensor([token_ids + [0] * (48 - len(token_ids))]))
    states = output.last_hidden_state[0]
    expected = torch.stack([output.pooler_output[0], states[0], states[1:4].mean(0), states[4:7].mean(0)])
    rows, truncated_rows = encode_with_new_tower([["a", "red", "dog"], ["word"] * 20])
    torch.testing.assert_close(rows.float(), expected, atol=3e-3, rtol=1e-3)
    assert truncated_rows.shape == (21, 32)
    assert not truncated_rows[-1].any()


def test_stored_sentences_are_read_without_running_the_network(monkeypatch):
    caption_words = [["stored", str(index)] for index in range(20)]
    expected = encode_with_new_tower(caption_words)
    monkeypatch.delattr(tower._FrozenTower, "_encode_batch")
    torch.testing.assert_close(encode_with_new_tower(caption_words[::-1]), expected[::-1], rtol=0, atol=0)


def test_state_dict_excludes_tower_weights_and_pins_their_revision(tmp_path):
    directory = shutil.copytree(create_text_tower(), tmp_path / "tower")
    state = tower.TextTower(None, 32, str(directory), 8, 0.0).state_dict()
    assert sum(tensor.numel() for tensor in state.values()) < 2000
    with (directory / "model.safetensors").open("ab") as file:
        file.write(b" ")
    with pytest.raises(UserError, match="has changed"):
        tower.TextTower(None, 32, str(directory), 8, 0.0).load_state_dict(state)
