import pytest
import torch

from captioner.errors import UserError
from captioner.structures import Captions
from captioner.text.vocabulary import END, START
from tests.runs import build_tiny_model, make_random_batch


@pytest.mark.parametrize(("every_step", "start_word", "start_token"), [(False, "null", START), (True, "w2", 6)])
def test_the_logits_follow_the_papers_equations(every_step, start_word, start_token):
    rnn = build_tiny_model(f"generator.image_every_step={every_step}", f"generator.start_word={start_word}").generator
    regions = make_random_batch(image_count=1).regions
    image, hidden, expected = rnn.image_projection(rnn.projection.whole(regions))[0], torch.zeros(rnn.hidden), []
    for t, token in enumerate([start_token, 7, 6, 9]):
        hidden = (
            rnn.input_projection(rnn.embedding.weight[token])
            + rnn.recurrent_projection(hidden)
            + image * (every_step or t == 0)
        ).relu()
        expected.append(rnn.output_projection(hidden))
    logits = rnn(regions, Captions(torch.tensor([[7, 6, 9, END]]), torch.tensor([0])))
    torch.testing.assert_close(logits, torch.stack(expected))


def test_the_output_bias_starts_at_the_log_frequencies():
    rnn = build_tiny_model(word_count=2).generator
    rnn.initialize_parameters(torch.tensor([0, 0, 200, 100, 500, 200]))
    torch.testing.assert_close(rnn.output_projection.bias[2:].exp(), torch.tensor([0.2, 0.1, 0.5, 0.2]))
    assert rnn.output_projection.bias.isfinite().all()


def test_an_unknown_start_word_is_rejected():
    with pytest.raises(UserError, match="not in the vocabulary"):
        build_tiny_model("generator.start_word=the")
