# ResNet50 and BERT-base, aligned in closed form and then trained in their last blocks. coco-paper is the plain recipe.
preset: coco-paper
data:
  captions_per_image: 5
image:
  trainable_blocks: 3
text:
  trainable_blocks: 4
  lr_scale: 0.3
head:
  start: fitted
train:
  lr: 3.0e-4
