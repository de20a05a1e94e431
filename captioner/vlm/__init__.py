"""Pretrained vision-language models as caption generators, on transformers and peft."""
