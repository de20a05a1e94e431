defaults:
  - _self_
  - data: saved  # the run's own
  - decode: saved
  - rerank: saved
  - trainer: default  # only its accelerator, devices and num_nodes are used

split: test
out: null
overwrite: false  # replace files in out that captioner did not write
meteor: false
rank_by: null
limit: null
prompt: null  # for a vision-language model; default: the run's own
