# An image tower learns to tell which way is up: vtssl pretrain --config rotation --data.train FOLDER
data:
  pairs: rotation
augment:
  min_crop: 0.35
image:
  name: resnet50
  pretrained: false
head:
  kind: identity
objective:
  contrastive: 0
  forward: 1
train:
  epochs: 100
