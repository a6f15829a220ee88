# vtssl sweep rsicd --data.train rsicd/train.jsonl --data.val rsicd/val.jsonl --out sweeps/rsicd
#
# The comparisons, which were written down before any cell ran:
# 1. Each pretrained tower against the same tower from scratch, as in the paper's Figure 5.
# 2. L_FP alone, and L_CL + L_FP, against L_CL.
# 3. L_IP against none, for each image tower. The theory predicts a gain that is largest with few labels.
# Each is decided by the probe with 5 labels a class. L_IP helps if, on validation, the better of its two weights gains
# a point there, and the gain holds with two more seeds. The other figures only describe. The test set is scored last.
title: "The three terms on RSICD's captions"
settings:
  preset: coco-paper
  data: {image_size: 48, captions_per_image: 5}
  image: {name: resnet18.a1_in1k, pretrained: false, lr_scale: 0.5}
  text: {name: google/bert_uncased_L-2_H-128_A-2, pretrained: false, lr_scale: 0.25, dropout: 0.0}
  head: {dim: 128}
  objective: {inverse: 0}
  train: {batch_size: 64, epochs: 6, lr: 2.0e-3, precision: fp32, validate_every: 3}
measure:
  - few_labels.top1_1
  - few_labels.top1_5
  - few_labels.top1_20
  - few_labels.top1_all
  - retrieval.mean_recall
  - shifts.top1_blur
  - shifts.top1_hue
  - shifts.top1_grey
  - information.i_z_t
  - information.i_z_s
  - information.unexplained_by_s
  - information.effective_rank
variants:
  both from scratch: {}
  pretrained text: {text.pretrained: true}
  pretrained image: {image.pretrained: true}
  both pretrained: {image.pretrained: true, text.pretrained: true}
  L_FP alone: {objective.contrastive: 0, objective.forward: 1, decoder.options: {n_embd: 128}}
  L_CL + L_FP: {objective.forward: 1, decoder.options: {n_embd: 128}}
  scratch + L_IP 0.1: {objective.inverse: 0.1}
  scratch + L_IP 1: {objective.inverse: 1}
  pretrained image + L_IP 0.1: {image.pretrained: true, objective.inverse: 0.1}
  pretrained image + L_IP 1: {image.pretrained: true, objective.inverse: 1}
