"""Example inputs, and their loss and captions according to transformers' own `forward` and `generate`."""

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from captioner.structures import Captions
from captioner.text.vocabulary import END, PAD, SPECIAL_TOKENS
from captioner.vlm.inputs import VlmInputs
from captioner.vlm.tower import VisionTower
from captioner.vlm.tuning import apply_tuning
from captioner.vlm.weights import load_model

IMAGES = [
    Image.fromarray(np.random.default_rng(index).integers(0, 256, (*size, 3), dtype=np.uint8))
    for index, size in enumerate([(40, 64), (24, 24), (70, 20)])
]
PROMPTS = ["caption this image", "a small red dog on the left", "caption this image"]
CAPTIONS = [(0, "a red dog."), (2, "the cat"), (0, "a red cat is on the left"), (1, "a"), (0, "a red dog.")]


def make_inputs(generator, images=IMAGES, prompts=PROMPTS):
    processor = generator.processor
    image_inputs = [processor.process_image(image) for image in images]
    if generator.reads_features:
        image_inputs = VisionTower(processor, torch.device("cpu"), torch.float32).encode_images(image_inputs)
    return VlmInputs.collate(image_inputs, [processor.encode_prompt(prompt) for prompt in prompts])


def make_captions(vocabulary, captions=CAPTIONS):
    tokens = pad_sequence([torch.tensor(vocabulary.encode_text(text)) for _, text in captions], True, PAD)
    return Captions(tokens, torch.tensor([owner for owner, _ in captions]))


def compute_loss(generator, inputs):
    captions = make_captions(generator.vocabulary)
    return torch.nn.functional.cross_entropy(generator(inputs, captions).float(), captions.tokens[captions.mask])


@torch.no_grad()
def perturb_weights(generator):
    """Change the trained weights of `generator`: LoRA's second matrix starts at 0, which hides the first's gradient."""
    torch.manual_seed(0)
    for weight in generator.state_dict().values():
        weight.add_(torch.randn_like(weight) * 0.03)
    return generator.eval()


def load_reference_model(generator):
    """Return a separate transformers model with the weights of `generator`."""
    model = load_model(generator.processor.source, torch.float32)
    apply_tuning(model, generator.tuning)
    weights = {name.removeprefix("model."): weight for name, weight in generator.state_dict().items()}
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return model.eval()


def process_example(processor, model_type, image, prompt, answer=None):
    """Return the arguments that the transformers `processor` gives, as each family's documentation calls it."""
    if processor.chat_template:
        messages = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": prompt}]}]
        if answer is not None:
            messages.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return dict(processor.apply_chat_template(messages, add_generation_prompt=answer is None, **options))
    if model_type == "paligemma":
        arguments = dict(processor(images=image, text=prompt, suffix=answer, return_tensors="pt"))
        return {key: value for key, value in arguments.items() if key != "labels"}
    text = prompt if answer is None or model_type == "florence2" else f"{prompt} {answer}"
    arguments = dict(processor(images=image, text=text, return_tensors="pt"))
    if model_type == "git":
        end = -1 if answer is None else None
        return {"input_ids": arguments["input_ids"][:, :end], "pixel_values": arguments["pixel_values"]}
    return arguments


def compute_reference_loss(model, processor):
    """Return the mean of `model`'s own loss over the tokens of CAPTIONS, with one forward pass for each caption."""
    model_type, end_id, total, token_count = model.config.model_type, model.generation_config.eos_token_id, 0, 0
    for owner, text in CAPTIONS:
        example = (processor, model_type, IMAGES[owner], PROMPTS[owner])
        arguments, prefix_length = process_example(*example, text), process_example(*example)["input_ids"].shape[1]
        if model_type == "florence2":
            bos_id = processor.tokenizer.bos_token_id
            labels = torch.tensor([[bos_id, *processor.tokenizer(text)["input_ids"], end_id]])
            arguments["decoder_input_ids"], prefix_length = labels.roll(1), 1  # the end token also starts the decoder
        else:
            if (
                model_type == "llava"
            ):  # its template ends an answer with a space, where `generate` expects the end token
                arguments["input_ids"][0, -1] = end_id
            if model_type == "blip":  # as its `generate` does
                arguments["input_ids"][0, 0], prefix_length = model.config.text_config.bos_token_id, prefix_length - 1
            labels = arguments["input_ids"].clone()
            labels[0, prefix_length + labels[0, prefix_length:].tolist().index(end_id) + 1 :] = -100
        labels[0, :prefix_length] = -100
        count = int((labels != -100).sum())
        total, token_count = total + count * model(**arguments, labels=labels).loss, token_count + count
    return total / token_count


def generate_reference_ids(model, generator, image, prompt, max_length):
    """Return the greedy caption of `model`, as ids of `generator.vocabulary` without END."""
    vocabulary, offset = generator.vocabulary, len(SPECIAL_TOKENS)
    arguments = process_example(generator.processor.processor, model.config.model_type, image, prompt)
    forced_count = int(model.config.is_encoder_decoder)
    allowed = [index - offset for index in range(offset, len(vocabulary)) if index not in vocabulary.suppressed_ids]
    steps = []

    def restrict_tokens(_, scores):
        if len(steps) < forced_count:
            steps.append(None)
            return scores
        ids = allowed if len(steps) == forced_count else [*allowed, vocabulary.eos_token_id]
        restricted = torch.full_like(scores, -torch.inf)
        restricted[:, ids] = scores[:, ids]
        steps.append(int(restricted.argmax()))
        return restricted

    output = model.generate(
        **arguments, do_sample=False, max_new_tokens=max_length + forced_count, logits_processor=[restrict_tokens]
    )
    ids = output[0, forced_count - len(steps) :].tolist()
    return [index + offset for index in ids if index != vocabulary.eos_token_id]


def strip_tokens(tokens):
    return [index for index in tokens.tolist() if index not in (PAD, END)]
