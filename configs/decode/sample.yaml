defaults:
  - shared/limits@_here_
  - _self_

kind: sample
samples: 1  # above 1, the highest-scoring sample is the caption
temperature: 1.0
top_k: 0  # 0 disables top-k filtering
top_p: 1.0
seed: 0
