import pytest
import torch

from captioner.alignment.losses import ContrastiveLoss, HardestMarginLoss, SummedMarginLoss
from captioner.text.vocabulary import END, PAD
from tests.runs import build_tiny_model, decode_words, list_options, make_random_batch


def test_brnn_matches_paper_equations():
    aligner = build_tiny_model("alignment.normalise=false").aligner
    for parameter in aligner.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    brnn, tokens = aligner.encoder, make_random_batch().captions.tokens
    expected = []
    for row in tokens:
        inputs = brnn.input_projection(brnn.embedding(row[(row != PAD) & (row != END)])).relu()
        forward_states, backward_states = [torch.zeros(brnn.hidden)], [torch.zeros(brnn.hidden)]
        for step in range(len(inputs)):
            forward_states.append((inputs[step] + brnn.forward_projection(forward_states[-1])).relu())
            backward_states.append((inputs[-1 - step] + brnn.backward_projection(backward_states[-1])).relu())
        summed_states = torch.stack(forward_states[1:]) + torch.stack(backward_states[:0:-1])
        expected.append(brnn.output_projection(summed_states).relu())
    word_vectors, packing = aligner.encode_sentences(tokens)
    torch.testing.assert_close(packing.order_by_caption(word_vectors), torch.cat(expected))


@pytest.mark.parametrize(
    "override", [f"{group}={option}" for group in ("encoder", "alignment") for option in list_options(group)]
)
def test_pair_score_is_independent_of_batch_and_padding(override):
    aligner = build_tiny_model(override).aligner
    regions, captions = make_random_batch(region_count=4)
    regions.mask[:, -1] = False
    sentences = aligner.encode_sentences(captions.tokens, decode_words(captions.tokens))
    scores = aligner(aligner.encode_images(regions), sentences)
    for caption_index, image_index in [(0, 0), (1, 3), (len(scores) - 1, 2)]:
        image = aligner.encode_images(regions.select([image_index]).remove_padding())
        tokens = captions.tokens[caption_index][captions.mask[caption_index]][None]
        single_score = aligner(image, aligner.encode_sentences(tokens, decode_words(tokens)))
        torch.testing.assert_close(single_score[0, 0], scores[caption_index, image_index])


def test_defrag_sums_positive_affinities():
    aligner, (regions, captions) = build_tiny_model("alignment=defrag", "encoder=gru").aligner, make_random_batch()
    regions.mask[1, 2] = False
    images, sentences = aligner.encode_images(regions), aligner.encode_sentences(captions.tokens)
    affinity = torch.einsum("md,brd->mbr", sentences.word_vectors, images.vectors).relu() * regions.mask
    torch.testing.assert_close(aligner(images, sentences), sentences.packing.sum(affinity.sum(2)))


@pytest.mark.parametrize("encoder", list_options("encoder"))
def test_empty_caption_has_finite_scores(encoder):
    aligner, tokens = build_tiny_model(f"encoder={encoder}").aligner, torch.tensor([[END, PAD], [5, END]])
    images = aligner.encode_images(make_random_batch().regions)
    scores = aligner(images, aligner.encode_sentences(tokens, decode_words(tokens)))
    assert scores.shape == (2, 4)
    assert scores.isfinite().all()


def test_normalized_single_region_score_is_scaled_cosine():
    aligner = build_tiny_model("alignment.scale=3").aligner
    regions, captions = make_random_batch(region_count=1)
    word_vectors, packing = sentences = aligner.encode_sentences(captions.tokens)
    cosines = torch.cosine_similarity(packing.sum(word_vectors)[:, None], aligner.projection.whole(regions), dim=-1)
    torch.testing.assert_close(aligner(aligner.encode_images(regions), sentences), 3 * cosines)


@pytest.mark.parametrize(
    ("loss", "compute_penalty"),
    [
        (SummedMarginLoss(1.0), lambda positive, negatives: (negatives - positive + 1).relu().sum()),
        (HardestMarginLoss(1.0), lambda positive, negatives: (negatives.max() - positive + 1).relu()),
        (
            ContrastiveLoss(0.5),
            lambda positive, negatives: -(torch.cat([positive[None], negatives]) / 0.5).log_softmax(0)[0],
        ),
    ],
)
def test_losses_exclude_own_captions_from_negative_samples(loss, compute_penalty):
    torch.manual_seed(0)
    owner, scores = torch.tensor([0, 0, 1, 2, 2, 2]), torch.randn(6, 3)
    total = 0
    for sentence, image in enumerate(owner):
        total += compute_penalty(scores[sentence, image], scores[sentence, torch.arange(3) != image])
        total += compute_penalty(scores[sentence, image], scores[owner != image, image])
    torch.testing.assert_close(loss(scores, owner), total / 6)
    single_image_scores = torch.randn(2, 1, requires_grad=True)
    loss(single_image_scores, torch.tensor([0, 0])).backward()
    assert not single_image_scores.grad.any()
