defaults:
  - _self_
  - data: scenes
  - regions: detector
  - backbone: resnet50_clip
  - projection: linear
  - encoder: brnn
  - alignment: mrf
  - ranking_loss: margin
  - generator: multimodal_rnn
  - generator@describer: null  # a second generator, which captions single boxes
  - vlm: null  # a pretrained vision-language model; experiment=vlm enables it
  - boltzmann: none
  - optimizer: adamw
  - optimizer@aligner_optimizer: null  # a second optimizer, for the parameters that only the aligner uses
  - schedule: null
  - snapshots: null
  - logger: none
  - callbacks: null
  - decode: beam
  - rerank: none
  - trainer: default
  - experiment: null
  - stage: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

name: null  # the prefix of the default run directory's name
run_dir: null  # default: a directory under runs/, named by a digest of the config
seed: 0
init_from: null  # a run whose model options, weights and vocabulary this one starts with

model:
  share: true  # the aligner and the generator share the word embedding and the region projection
  width: 512  # of the joint embedding space of regions and words
  word_width: 300
  word_std: 0.1  # the standard deviation of the initial embedding
  aligner_word_std: null  # the same for the aligner's embedding, if it is not shared
  word_vectors: null  # a GloVe or word2vec text file that initializes the embedding
  freeze_word_vectors: false
  feature_dropout: 0.2
  standardise: true
  context: true  # add the whole image's vector to each box's

vocabulary:
  min_count: null  # default: the highest count up to auto_min_count that covers 95% of the word occurrences
  auto_min_count: 5
  cased: auto  # learn capitals and punctuation; auto: except on the public benchmarks and the scenes

objectives:  # a weighted sum; an objective whose component is disabled is skipped
  caption:
    kind: caption
    weight: 1.0
    label_smoothing: 0.0
    scheduled_sampling: 0.0  # the probability, at the end of the run, that an input token is the model's own
  ranking:
    kind: ranking
    weight: 0.05
  self_critical:  # stage=self_critical enables it
    kind: self_critical
    weight: 0.0
    samples: 5
    baseline: mean  # of the image's other samples; or greedy
    end_token: true  # include the end token in the reward
    max_length: auto  # from the lengths of the training captions
  regions:  # the describer's, on the (box, phrase) pairs that the MRF finds
    kind: regions
    weight: 1.0
    beta: 0.2
    tau: 0.0  # above 0, paths are sampled from the posterior
    candidates: 1  # boxes for each phrase; with more, the aligner learns from the describer too
    label_smoothing: 0.0
  coherence:  # the squared difference of consecutive hidden states, in the other objectives' forward passes
    kind: coherence
    weight: 0.0

region_decode:  # the decoding of the describer's phrases
  kind: beam
  beam_size: 3
  length_penalty: 0.5
  max_length: auto

averaging:
  decay: null  # such as 0.99: validate and keep a moving average of the weights

finetune:
  stages: 0  # how many of the backbone's last stages are trained, from pixels
  lr_factor: 0.02  # their learning rate, as a multiple of optimizer.lr

augmentation:  # of the training images, in a run that trains from pixels; null disables it
  min_crop_area: 0.8  # a random crop keeps this fraction of the image or more
  color_jitter: 0.1  # the largest relative change of brightness and contrast
  flip_probability: 0.0  # of a horizontal flip, which contradicts captions that say left or right

loader:
  batch_size: 50  # images over all processes, each with all of its captions
  workers: 0  # threads that prefetch batches
  pin_memory: false  # on a GPU, true lets the copy of a batch overlap the previous step

schedule:  # linear warm-up over at most a tenth of the run, and cosine decay to `final` times the learning rate
  warmup_steps: 100
  final: 0.0

checkpoint:
  monitor: null  # the validation metric that selects best.ckpt; default CIDEr, or recall_sum with no generator
  every_n_minutes: 5  # last.ckpt is also saved after each validation, and on a signal
  every_n_steps: null

early_stopping:
  patience: null  # validations without a new best

hydra:
  # captioner chooses the run directory, so Hydra creates a directory only for a sweep.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs/sweeps/${now:%Y-%m-%d_%H-%M-%S}
    subdir: .
  job:
    name: captioner
