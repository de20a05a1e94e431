# @package _global_
# An LSTM that receives images only through a frozen Boltzmann machine's joint layer. Set init_from=RUN.
defaults:
  - override /regions: whole
  - override /backbone: siglip2
  - override /projection: joint
  - override /encoder: none
  - override /alignment: none
  - override /generator: lstm
  - override /boltzmann: dbm

name: dbm_captions
init_from: ???
objectives:
  boltzmann:
    weight: 0.0
trainer:
  auto_epochs: 4
  check_val_every_n_epoch: 4
