# Every region with a positive affinity to a word adds to the score.
defaults:
  - shared/space@_here_
  - _self_

kind: defrag
scale: 1.0
