title: "Figure 5: COCO's four tower settings, and the weight of L_IP"
seeds: [0, 1, 2, 3, 4]
measure: [linear.micro_roc_auc, linear.micro_roc_auc_thresholded, linear.subset_accuracy, linear.hamming_loss]
panels:
  towers:
    settings: {objective.inverse: 0}
    variants:
      both from scratch: {preset: coco-scratch}
      pretrained text: {preset: coco-scratch-image}
      pretrained image: {preset: coco-scratch-text}
      both pretrained: {preset: coco-paper}
  weight:  # L_IP as the authors apply it: after G, and not at unit length
    settings: {preset: coco-scratch-text, objective.inverse_on: projections, objective.inverse_normalize: false}
    grid:
      objective.inverse: [0, 0.005, 0.01, 0.025, 0.05, 0.1]
