# SimCLR (Chen et al., 2020) with L_IP, for any images: vtssl pretrain --config simclr --data.train FOLDER
data:
  pairs: two_views
augment:
  min_crop: 0.08
  color_jitter: 0.4
views:
  hue: 0.1
  jitter_share: 0.8
  grey_share: 0.2
  blur_share: 0.5
image:
  name: resnet50
  pretrained: false
head:
  kind: mlp
  dim: 128
objective:
  contrastive: 2  # The recipe adds its two directions, where vtssl averages them.
  inverse: 5.859375e-5  # The paper's 0.03, which is for a mean over 512 dimensions.
  inverse_normalize: false
  negatives: both_views
  temperature: 0.5
  learn_temperature: false
train:
  batch_size: 256
  epochs: 100
  optimizer: lars
  lr: 1.0  # batch/256, as for CIFAR-10
  warmup: 0.1
  weight_decay: 1.0e-6
  clip_norm: null
