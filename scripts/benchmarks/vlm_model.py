"""A model with the architecture of SmolVLM-256M and random weights, for a machine with no network."""

from collections.abc import Iterable
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY_SIZE = 49280
SPECIAL_TOKENS = ["<|im_start|>", "<global-img>", "<fake_token_around_image>", "<image>", "<end_of_utterance>", "<pad>"]
CHAT_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message['role'] | capitalize }}:"
    "{% for part in message['content'] %}{{ '<image>' if part['type'] == 'image' else ' ' + part['text'] }}{% endfor %}"
    "<end_of_utterance>{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


def save_random_model(directory: Path, texts: Iterable[str]) -> Path:
    """Write the model and its processor into `directory`, and return it. Each word of `texts` is one token."""
    splitter = pre_tokenizers.Whitespace()
    words = sorted({word for text in texts for word, _ in splitter.pre_tokenize_str(text)} | {"unknown"})
    words += [f"word{index}" for index in range(VOCABULARY_SIZE - len(SPECIAL_TOKENS) - len(words))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "unknown"))
    backend.pre_tokenizer = splitter
    backend.add_special_tokens(SPECIAL_TOKENS)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|im_start|>", eos_token="<end_of_utterance>", pad_token="<pad>"
    )
    image_processor = transformers.Idefics3ImageProcessor(max_image_size={"longest_edge": 512})
    processor = transformers.Idefics3Processor(image_processor, tokenizer, 64, chat_template=CHAT_TEMPLATE)
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    text_config = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
    vision_config = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", "vocab_size": VOCABULARY_SIZE, "num_key_value_heads": 3}
        | text_config
        | ids,
        vision_config={"image_size": 512, "patch_size": 16} | vision_config,
        scale_factor=4,
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory
