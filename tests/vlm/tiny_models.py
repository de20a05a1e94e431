"""Builds tiny vision-language models with random weights, each with its family's real processor. No download."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

WORDS = [
    "a",
    "the",
    "dog",
    "cat",
    "red",
    "blue",
    "green",
    "circle",
    "square",
    "and",
    "on",
    "of",
    "is",
    "with",
    "left",
    "right",
    "small",
    "large",
    "caption",
    "image",
    "this",
]
TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION = {**TEXT, "image_size": 32, "patch_size": 8}
SIZE = {"height": 32, "width": 32}
CONTENT = (
    "{% for part in message['content'] %}{% if part['type'] == 'image' %}IMAGE{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}"
)


def make_chat_template(start, turn, image, generation_prompt):
    body = turn.replace("CONTENT", CONTENT.replace("IMAGE", f"{{{{ {image!r} }}}}"))
    return (
        f"{start}{{% for message in messages %}}{body}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{generation_prompt}{{% endif %}}"
    )


def make_byte_tokenizer(special_tokens=(), adds_bos=False, **named_tokens):
    """Return a byte-level BPE tokenizer in which each of WORDS is one token after a space."""
    tokens, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), []
    for word in WORDS:
        for length, letter in enumerate(word):
            if (prefix := f"Ġ{word[:length]}") + letter not in tokens:
                tokens.append(prefix + letter)
                merges.append((prefix, letter))
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<pad>", "<s>", "</s>", *special_tokens, *named_tokens.values()])
    if adds_bos:
        bos = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=named_tokens,
    )


def make_wordpiece_tokenizer():
    letters = "abcdefghijklmnopqrstuvwxyz.,'<>[]"
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = dict.fromkeys([*specials, *WORDS, *letters, *(f"##{letter}" for letter in letters)])
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def describe_text_model(tokenizer, model_type, **options):
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    sizes = {"vocab_size": len(tokenizer) + 3, "num_key_value_heads": 2, "head_dim": 8}
    return {"model_type": model_type, **TEXT, **sizes, **ids, **options}


def build_idefics3():
    tags = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = make_byte_tokenizer(
        ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *tags]
    )
    turn = (
        "{{ message['role'] | capitalize }}{{ ':' if message['content'][0]['type'] == 'image' else ': ' }}"
        "CONTENT<end_of_utterance>\n"
    )
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32}),
        tokenizer,
        image_seq_len=4,
        chat_template=make_chat_template("<s>", turn, "<image>", "Assistant:"),
    )
    config = transformers.Idefics3Config(
        text_config=describe_text_model(tokenizer, "llama"),
        vision_config=VISION,
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return config, processor, tokenizer.convert_tokens_to_ids("<end_of_utterance>")


def build_llava(text_model_type="llama", **text_options):
    tokenizer = make_byte_tokenizer(adds_bos=True, image_token="<image>")
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SIZE),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=make_chat_template("", "{{ message['role'] | upper }}: CONTENT ", "<image>\n", "ASSISTANT:"),
    )
    config = transformers.LlavaConfig(
        text_config=describe_text_model(tokenizer, text_model_type, **text_options),
        vision_config={"model_type": "clip_vision_model", **VISION},
        image_token_index=tokenizer.image_token_id,
    )
    return config, processor, tokenizer.eos_token_id


def build_qwen(prefix, vision_config, patch_size=4, **text_options):
    names = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = make_byte_tokenizer(names)
    _, end_id, *ids = tokenizer.convert_tokens_to_ids(names)
    turn, image = (
        "<|im_start|>{{ message['role'] + '\n' }}CONTENT<|im_end|>\n",
        "<|vision_start|><|image_pad|><|vision_end|>",
    )
    video_prefix = "Qwen3VL" if prefix == "Qwen3VL" else "Qwen2VL"
    processor = getattr(transformers, f"{prefix}Processor")(
        transformers.Qwen2VLImageProcessor(patch_size=patch_size, size={"shortest_edge": 64, "longest_edge": 1024}),
        tokenizer,
        getattr(transformers, f"{video_prefix}VideoProcessor")(),
        chat_template=make_chat_template("", turn, image, "<|im_start|>assistant\n"),
    )
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 100.0}
    text_config = describe_text_model(tokenizer, None, rope_parameters=rope, **text_options)
    del text_config["model_type"]
    keys = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = getattr(transformers, f"{prefix}Config")(
        text_config=text_config,
        vision_config={"depth": 2, "num_heads": 2, "patch_size": patch_size, "hidden_size": 32, **vision_config},
        **dict(zip(keys, ids, strict=True)),
    )
    return config, processor, end_id


def build_gemma3():
    tokenizer = make_byte_tokenizer(
        ["<start_of_turn>", "<end_of_turn>"],
        adds_bos=True,
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
        image_token="<image_soft_token>",
    )
    turn = "<start_of_turn>{{ ('user' if message['role'] == 'user' else 'model') + '\n' }}CONTENT<end_of_turn>\n"
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size=SIZE),
        tokenizer,
        image_seq_length=4,
        chat_template=make_chat_template("<s>", turn, "<start_of_image>", "<start_of_turn>model\n"),
    )
    layers = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 8}
    config = transformers.Gemma3Config(
        text_config=describe_text_model(tokenizer, "gemma3_text", **layers),
        vision_config={**VISION, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    return config, processor, tokenizer.convert_tokens_to_ids("<end_of_turn>")


def build_paligemma(text_model_type="gemma", **text_options):
    tokenizer = make_byte_tokenizer(image_token="<image>")
    image_processor = transformers.SiglipImageProcessor(size=SIZE)
    image_processor.image_seq_length = 16
    processor = transformers.PaliGemmaProcessor(image_processor, tokenizer)
    config = transformers.PaliGemmaConfig(
        text_config=describe_text_model(tokenizer, text_model_type, **text_options),
        vision_config={**VISION, "vision_use_head": False},
        image_token_index=tokenizer.image_token_id,
        projection_dim=32,
        hidden_size=32,
    )
    return config, processor, tokenizer.eos_token_id


def build_blip():
    tokenizer = make_wordpiece_tokenizer()
    ids = {"bos_token_id": len(tokenizer), "sep_token_id": tokenizer.sep_token_id, "pad_token_id": 0}
    text_config = {**TEXT, **ids, "vocab_size": len(tokenizer) + 2, "encoder_hidden_size": 32}
    config = transformers.BlipConfig(text_config=text_config, vision_config=VISION)
    return (
        config,
        transformers.BlipProcessor(transformers.BlipImageProcessor(size=SIZE), tokenizer),
        ids["sep_token_id"],
    )


def build_git():
    tokenizer = make_wordpiece_tokenizer()
    ids = {"bos_token_id": tokenizer.cls_token_id, "eos_token_id": tokenizer.sep_token_id, "pad_token_id": 0}
    config = transformers.GitConfig(vision_config=VISION, vocab_size=len(tokenizer), **TEXT, **ids)
    image_processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SIZE)
    return config, transformers.GitProcessor(image_processor, tokenizer), tokenizer.sep_token_id


def build_florence2():
    tokenizer = make_byte_tokenizer(image_token="<image>")
    image_processor = transformers.CLIPImageProcessor(size={"height": 64, "width": 64}, do_center_crop=False)
    image_processor.image_seq_length = 5
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    text_config = {
        **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()},
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")},
        "model_type": "bart",
        "d_model": 32,
        "vocab_size": len(tokenizer),
        "decoder_start_token_id": tokenizer.eos_token_id,
        "forced_eos_token_id": None,
    }
    stages = {"depths": [1] * 4, "embed_dim": [8, 8, 16, 16], "num_heads": [2] * 4, "num_groups": [2] * 4}
    config = transformers.Florence2Config(
        text_config=text_config,
        vision_config={**stages, "window_size": 2, "projection_dim": 32},
        image_token_id=tokenizer.image_token_id,
    )
    return config, transformers.Florence2Processor(image_processor, tokenizer), tokenizer.eos_token_id


_QWEN_VISION = {"intermediate_size": 48, "out_hidden_size": 32}
_BUILDERS = {
    "idefics3": build_idefics3,
    "llava": build_llava,
    "qwen2_vl": lambda: build_qwen("Qwen2VL", {"embed_dim": 16}),
    "qwen2_5_vl": lambda: build_qwen("Qwen2_5_VL", {**_QWEN_VISION, "window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": lambda: build_qwen(
        "Qwen3VL", {**_QWEN_VISION, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    ),
    "gemma3": build_gemma3,
    "paligemma": build_paligemma,
    "blip": build_blip,
    "git": build_git,
    "florence2": build_florence2,
    # Other text models behind the same towers.
    "llava_mistral": lambda: build_llava("mistral", sliding_window=6),
    "llava_qwen2": lambda: build_llava("qwen2"),
    "llava_qwen3": lambda: build_llava("qwen3"),
    "paligemma2": lambda: build_paligemma(
        "gemma2", attn_logit_softcapping=1.0, final_logit_softcapping=3.0, query_pre_attn_scalar=8
    ),
}
FAMILIES = tuple(_BUILDERS)


def save_tiny_model(family, directory):
    """Write a model of `family` and its processor into `directory`, and return that path. The weights are seeded."""
    config, processor, end_id = _BUILDERS[family]()
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim > 1:  # large enough that a caption depends on the image and on every earlier token
                parameter.normal_(std=parameter[0].numel() ** -0.5)
    model.generation_config.eos_token_id = end_id
    if family == "florence2":
        model.generation_config.forced_bos_token_id = processor.tokenizer.bos_token_id
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return Path(directory)
