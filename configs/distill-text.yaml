# MiniLM learns to stand in for the text tower of `teacher`. Images keep their embeddings, so an index stays valid.
data:
  captions_per_image: 4
augment:
  min_crop: 1.0
  flip: false
image:
  name: teacher
  frozen: true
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
  lr: 1.0e-3
  keep: best
