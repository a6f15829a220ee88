# 10,000 images of CIFAR-10 within 15 minutes on two cores. All 50,000 take five times as long.
preset: cifar10
augment:
  min_crop: 0.25
image:
  name: resnet10t
  options:
    channels: [16, 32, 64, 128]
    stem_width: 16
objective:
  temperature: 0.2
train:
  batch_size: 128
  epochs: 28
  optimizer: adamw
  lr: 3.0e-3
  warmup: 0.05
  weight_decay: 0.05
