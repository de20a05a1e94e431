# @package _global_
# One GPU. Precision stays `auto`, which is bf16 on every GPU that has it.
defaults:
  - default@trainer

trainer:
  accelerator: gpu
loader:
  workers: 4
  pin_memory: true
