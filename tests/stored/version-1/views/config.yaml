preset: simclr
out: /tmp/vtssl-stored/views
seed: 0
data:
  root: null
  year: null
  train: /tmp/vtssl-stored/data
  val: null
  val_share: null
  hold_out: images
  images: null
  format: null
  encoding: utf-8
  image_column: null
  caption_column: null
  label_column: null
  label_separator: ',;|'
  samples: null
  pairs: two_views
  image_size: 32
  workers: 0
  reduced_decoding: true
  cache: null
  cache_gigabytes: 5.0
  max_bad_share: 0.05
augment:
  min_crop: 0.08
  flip: true
  stretch: 1.3333333333333333
  color_jitter: 0.4
views:
  source_size: null
  rotation: 0.0
  shift: 0.0
  hue: 0.1
  jitter_share: 0.8
  grey_share: 0.2
  blur_share: 0.5
image:
  name: resnet10t
  pretrained: false
  frozen: false
  frozen_batch_norm: false
  small_stem: false
  lr_scale: 0.1
  options:
    channels:
    - 4
    - 4
    - 4
    - 8
    stem_width: 4
text:
  name: google-bert/bert-base-uncased
  pretrained: true
  frozen: false
  lr_scale: 0.03
  vocabulary_size: null
  max_length: 128
  pooling: mean
  dropout: null
  options: {}
head:
  kind: mlp
  dim: 4
objective:
  contrastive: 2.0
  forward: 0.0
  inverse: 5.859375e-05
  bound: cpc
  negatives: both_views
  temperature: 0.5
  learn_temperature: false
  normalize: true
  inverse_on: features
  inverse_normalize: false
  reconstruction: mse
  mask_share: 0.15
train:
  batch_size: 8
  micro_batch_size: null
  epochs: 100
  steps: 6
  optimizer: lars
  lr: 0.1
  warmup: 0.1
  schedule: cosine
  weight_decay: 1.0e-06
  clip_norm: null
  precision: fp32
  compile: false
  checkpoint_activations: false
  validate_every: 1
  checkpoint_every: 3
  keep_checkpoints: 2
probe:
  tower: null
  penalty: null
  label_share: 1.0
  shots: null
  prompt: a photo of a {}
  blanks: null
  words: null
  direction: she - he
information:
  every: null
  images: 10000
  estimator: infonce
log:
  tensorboard: false
  wandb: false
