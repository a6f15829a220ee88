# BERT-base goes on learning masked tokens, on your text: vtssl pretrain --config mlm --data.train corpus.txt
data:
  pairs: masked_tokens  # next_sentence or sentence_order adds that task.
text:
  name: google-bert/bert-base-uncased
  lr_scale: 1.0
head:
  kind: identity
objective:
  contrastive: 0
  forward: 1
train:
  batch_size: 64
  epochs: 3
  lr: 5.0e-5
  weight_decay: 0.01
  clip_norm: 1.0
