# A whole image tower and a new linear layer, on labels: vtssl pretrain --config finetune --image.name RUN --data.train DATA
data:
  pairs: image_label
head:
  kind: identity
objective:
  contrastive: 0
  forward: 1
train:
  batch_size: 32
  epochs: 10
