"""Captions as bags of content words."""

import torch
from torch import Tensor, nn

from captioner.errors import UserError
from captioner.metrics.language import BAD_ENDINGS
from captioner.structures import Captions
from captioner.text.vocabulary import SubwordVocabulary, Vocabulary

# The closed word classes of English, without the words in BAD_ENDINGS. Numerals are content words.
_CLOSED_CLASSES = {
    "determiners": "all another any both each either every no other others some such these this those",
    "pronouns": "he her hers herself him himself i it itself me one's she someone something them themselves there they "
    "us we what where whom you",
    "prepositions": "about above across after along alongside amid amongst around away before behind below beneath by "
    "down inside like next off out outside over past through throughout under underneath up within without",
    "conjunctions": "if nor so then though until when",
    "auxiliaries": "be been being can could did do does doing had has have having may might will would",
    "particles": "also just not very 'll 're 's 've n't -lrb- -rrb- -lsb- -rsb- -lcb- -rcb-",
}
FUNCTION_WORDS = BAD_ENDINGS | {word for words in _CLOSED_CLASSES.values() for word in words.split()}


class BagOfWords(nn.Module):
    """Counts the content words of `vocabulary`. `words` lists them in its order, which is most frequent first."""

    token_ids: Tensor  # of `words`

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        if isinstance(vocabulary, SubwordVocabulary):
            raise UserError(
                "A Boltzmann machine counts whole words, not a language model's subword tokens. Use another generator."
            )
        self.words = [word for word in vocabulary.words if word not in FUNCTION_WORDS and any(map(str.isalnum, word))]
        if not self.words:
            raise UserError("The vocabulary has no content words. Lower vocabulary.min_count or add data.")
        self.vocabulary_size = len(vocabulary)
        self.register_buffer("token_ids", torch.tensor(vocabulary.encode(self.words)[:-1]), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the counts [N, V] of `words` in each caption of `tokens` [N, T]."""
        ones = torch.ones(tokens.shape, device=tokens.device)
        counts = ones.new_zeros(len(tokens), self.vocabulary_size).scatter_add_(1, tokens, ones)
        return counts.index_select(1, self.token_ids)

    def count_per_image(self, captions: Captions, image_count: int) -> Tensor:
        """Return the counts [`image_count`, V] of `words`, summed over each image's `captions`."""
        ones = torch.ones(captions.tokens.numel(), device=captions.tokens.device)
        flat_indices = (captions.owner[:, None] * self.vocabulary_size + captions.tokens).flatten()
        counts = ones.new_zeros(image_count * self.vocabulary_size).index_add_(0, flat_indices, ones)
        return counts.view(image_count, -1).index_select(1, self.token_ids)
