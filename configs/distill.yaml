# DINOv2-small and MiniLM learn the embeddings of `teacher`, from pairs and from unpaired images and texts.
data:
  image_size: 168
  captions_per_image: 3
  cache_gigabytes: 20
augment:  # With no augmentation, the frozen blocks see each image once.
  min_crop: 1.0
  flip: false
image:
  name: facebook/dinov2-small
  pooling: class_and_mean
  trainable_blocks: 4
  lr_scale: 0.3
text:
  name: sentence-transformers/all-MiniLM-L6-v2
  lr_scale: 0.3
head:
  start: fitted
objective:
  contrastive: 0.0
  inverse: 0.0
  distillation: 1.0
train:
  fit_to_data: true
  batch_size: 64
  epochs: 4
  lr: 5.0e-4
  keep: best
