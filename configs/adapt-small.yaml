# DINOv2-small and MiniLM, aligned in closed form. Then MiniLM and the last two blocks of DINOv2 train.
data:
  captions_per_image: 5
  cache_gigabytes: 20
augment:  # With no augmentation, the frozen blocks see each image once.
  min_crop: 1.0
  flip: false
image:
  name: facebook/dinov2-small
  pooling: class_and_mean
  trainable_blocks: 2
  lr_scale: 0.3
text:
  name: sentence-transformers/all-MiniLM-L6-v2
  lr_scale: 0.3
head:
  start: fitted
  shared: false
objective:
  inverse: 0.0
train:
  fit_to_data: true
  batch_size: 64
  epochs: 3
  lr: 5.0e-4
  keep: best
  patience: 3
