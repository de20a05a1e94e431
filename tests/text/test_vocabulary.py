from captioner.text.vocabulary import END, UNKNOWN, Vocabulary


def test_a_vocabulary_keeps_frequent_words_and_never_encodes_text_as_a_special_token():
    vocabulary = Vocabulary.from_captions([["b", "<end>", "rare"], ["b", "<end>", "b"]], min_count=2)
    assert vocabulary.words == ["b", "<end>"]
    assert vocabulary.encode(["<end>", "rare"]) == [5, UNKNOWN, END]
    assert vocabulary.decode([4, 5, END, 0]) == ["b", "<end>"]
