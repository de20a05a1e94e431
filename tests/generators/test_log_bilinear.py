import pytest
import torch

from captioner.errors import UserError
from captioner.structures import Captions
from captioner.text.vocabulary import END, START
from tests.runs import build_tiny_model, make_random_batch

TOKENS = [7, 6, 9, 4, 11, 5, 8, END]  # longer than the context


def build_perturbed_generator(name, *overrides):
    generator = build_tiny_model(f"generator={name}", *overrides).generator
    for parameter in generator.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return generator


@pytest.mark.parametrize("context", [1, 5])
@pytest.mark.parametrize("name", ["lbl", "mlbl_b", "mlbl_f"])
def test_the_logits_follow_the_papers_equations(name, context):
    model, regions = (
        build_perturbed_generator(name, f"generator.context={context}"),
        make_random_batch(image_count=1).regions,
    )
    if name == "mlbl_f":
        word_vectors = model.factor_projection.weight.T @ model.output_projection.weight.T  # E
    else:
        word_vectors = model.embedding.weight.T  # R^T
    context_matrices = model.context_projection.weight.chunk(context, 1)
    inputs, expected = [START] * context + TOKENS, []
    for t in range(len(TOKENS)):
        r = sum(matrix @ word_vectors[:, token] for matrix, token in zip(context_matrices, inputs[t:], strict=False))
        if name != "lbl":
            (x,) = model.projection.whole(regions)
            r = r + model.image_projection.weight @ x
        if name == "mlbl_f":
            factors = model.factor_projection.weight @ r * model.gate_projection(x)
            expected.append(model.output_projection.weight @ factors + model.output_projection.bias)
        else:
            expected.append(word_vectors.T @ r + model.readout.bias)
    logits = model(regions, Captions(torch.tensor([TOKENS]), torch.tensor([0])))
    torch.testing.assert_close(logits, torch.stack(expected), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.get_word_vectors(), word_vectors.T)


@pytest.mark.parametrize("factors", [5, 40])
def test_a_gate_of_ones_turns_the_factored_model_into_the_biased_one(factors):
    factored, biased, batch = (
        build_perturbed_generator("mlbl_f", f"generator.hidden={factors}"),
        build_perturbed_generator("mlbl_b"),
        make_random_batch(),
    )
    for name in ("projection", "context_projection", "image_projection"):
        setattr(biased, name, getattr(factored, name))
    biased.embedding.weight.data = factored.get_word_vectors().detach()
    biased.readout.bias = factored.output_projection.bias
    assert not torch.allclose(factored(*batch), biased(*batch), atol=0.01)
    factored.gate_projection.weight.data.zero_()
    factored.gate_projection.bias.data.fill_(1)
    torch.testing.assert_close(factored(*batch), biased(*batch), atol=1e-4, rtol=1e-4)


def test_a_zero_image_matrix_turns_the_biased_model_into_lbl():
    biased, text_only, batch = (
        build_perturbed_generator("mlbl_b"),
        build_perturbed_generator("lbl"),
        make_random_batch(),
    )
    assert not text_only.load_state_dict(biased.state_dict(), strict=False).missing_keys
    assert not torch.allclose(biased(*batch), text_only(*batch), atol=0.01)
    biased.image_projection.weight.data.zero_()
    assert torch.equal(biased(*batch), text_only(*batch))


@pytest.mark.parametrize("factors", [5, 12, 40])
def test_the_factors_start_at_the_best_approximation_of_the_word_vectors(factors):
    """By Eckart and Young, its squared error is the sum of the Gram matrix's smallest eigenvalues."""
    model = build_tiny_model("generator=mlbl_f", f"generator.hidden={factors}")
    vectors = model.embeddings[0].weight.data.normal_()  # 12 by 32
    model.generator.initialize_parameters(torch.ones(12))
    minimum_error = torch.linalg.eigvalsh(vectors @ vectors.T).flip(0)[factors:].sum()
    torch.testing.assert_close(
        (model.generator.get_word_vectors() - vectors).square().sum(), minimum_error, atol=1e-3, rtol=1e-4
    )
    model.generator(*make_random_batch()).square().sum().backward()
    assert model.generator.output_projection.weight.grad.any(0).all()  # every factor has a gradient


@pytest.mark.parametrize("name", ["lbl", "mlbl_b", "mlbl_f"])
def test_frozen_word_vectors_stay_frozen(name):
    assert build_tiny_model(f"generator={name}").generator.get_word_vectors().requires_grad
    assert (
        not build_tiny_model(f"generator={name}", "model.freeze_word_vectors=true")
        .generator.get_word_vectors()
        .requires_grad
    )


def test_an_empty_context_is_rejected():
    with pytest.raises(UserError, match="1 or more"):
        build_tiny_model("generator=lbl", "generator.context=0")
