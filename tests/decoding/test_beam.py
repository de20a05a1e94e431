import pytest

from captioner.decoding.beam import BeamSearch
from captioner.text.vocabulary import END, PAD, SPECIAL_TOKENS, START, UNKNOWN
from tests.runs import build_tiny_model, make_random_batch


@pytest.mark.parametrize(("end_bias", "expected_length"), [(-50, 5), (50, 1)])
@pytest.mark.parametrize("beam_size", [1, 3, 100])
def test_a_caption_respects_the_length_limits_and_has_no_special_tokens(end_bias, expected_length, beam_size):
    generator = build_tiny_model().generator
    generator.output_projection.bias.data[[PAD, START, UNKNOWN]] = 20
    generator.output_projection.bias.data[END] = end_bias
    search = BeamSearch(beam_size, length_penalty=1.0, max_length=5)
    for tokens in search(generator, make_random_batch().regions).tokens[:, 0]:
        assert (tokens[:expected_length] >= len(SPECIAL_TOKENS)).all()
        assert tokens[expected_length:].tolist() == [END] + [PAD] * (5 - expected_length)
