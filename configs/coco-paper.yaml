# The plain recipe of the paper's best setting on COCO: all of a pretrained ResNet50 and BERT-base, from random heads.
data:
  root: data/coco
  image_size: 224
image:
  name: resnet50.a1_in1k
  pretrained: true
text:
  name: google-bert/bert-base-uncased
  pretrained: true
train:
  batch_size: 128
  epochs: 10
  lr: 1.0e-3
