# @package _global_
# The second stage of Karpathy and Fei-Fei (2015): a describer learns from a frozen aligner's (box, phrase) pairs.
# Set the data and init_from=RUN.
defaults:
  - override /generator@describer: gru

init_from: ???
describer:
  hidden: 256
  dropout: 0.1
  tie: false
objectives:
  caption:
    weight: 0.0
  ranking:
    weight: 0.0
  regions:
    tau: 0.0
    candidates: 1
checkpoint:
  monitor: latest
