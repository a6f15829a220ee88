preset: demo
out: /tmp/vtssl-stored/decoder
seed: 0
data:
  root: null
  year: null
  train: /tmp/vtssl-stored/data
  val: null
  test: null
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
  split_column: split
  version: 2
  pairs: caption
  image_size: 32
  workers: 0
  reduced_decoding: true
  cache: null
  cache_gigabytes: 5.0
  max_bad_share: 0.05
  captions_per_image: 1
augment:
  min_crop: 1.0
  flip: true
  stretch: 1.3333333333333333
  color_jitter: 0.0
views:
  source_size: null
  rotation: 0.0
  shift: 0.0
  hue: 0.0
  jitter_share: 1.0
  grey_share: 0.0
  blur_share: 0.0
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
  pooling: model
  trainable_blocks: null
  lora_rank: null
  patch_dropout: 0.0
text:
  name: bert
  pretrained: false
  frozen: false
  lr_scale: 0.03
  vocabulary_size: 320
  max_length: 128
  pooling: mean
  dropout: 0.1
  options:
    hidden_size: 8
    intermediate_size: 8
    num_hidden_layers: 1
    num_attention_heads: 2
    max_position_embeddings: 64
  trainable_blocks: null
  lora_rank: null
head:
  kind: linear
  dim: 4
  shared: true
  start: random
objective:
  contrastive: 1.0
  forward: 1.0
  inverse: 0.1
  bound: cpc
  negatives: both_ways
  temperature: 0.07
  learn_temperature: true
  normalize: true
  inverse_on: features
  inverse_normalize: true
  reconstruction: mse
  mask_share: 0.15
train:
  batch_size: 8
  micro_batch_size: null
  epochs: 12
  steps: 6
  optimizer: adamw
  lr: 0.003
  warmup: 0.05
  schedule: cosine
  weight_decay: 0.05
  clip_norm: 5.0
  precision: fp32
  compile: false
  checkpoint_activations: false
  validate_every: 1
  checkpoint_every: 3
  keep_checkpoints: 2
  fit_to_data: false
  keep: last
  patience: null
  sync_batch_norm: true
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
init: null
device: auto
decoder:
  name: null
  input: features
  lr_scale: 0.1
  options:
    n_layer: 1
    n_embd: 8
    n_head: 2
