# The same for a text tower: vtssl pretrain --config finetune-text --text.name RUN --data.train DATA
preset: finetune
data:
  pairs: text_label
train:
  epochs: 4
