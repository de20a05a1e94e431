# @package _global_
# A process for each GPU, or for each task of torchrun or srun. With no GPU, set trainer.devices=N.
defaults:
  - gpu

trainer:
  accelerator: auto
  devices: auto
  strategy: ddp
