# Omniglot within 15 minutes on two cores: a narrower start, and more and smaller steps.
preset: omniglot
image:
  options:
    channels: [16, 64, 128, 128]
train:
  batch_size: 128
  epochs: 230
  optimizer: adamw
  lr: 3.0e-3
  warmup: 0.05
  schedule: cosine
  weight_decay: 0.05
