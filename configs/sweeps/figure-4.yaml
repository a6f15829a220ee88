title: "Figure 4: the three terms, and the weight of L_IP"
seeds: [0, 1, 2, 3, 4]
panels:
  omniglot-terms:
    settings: {preset: omniglot, train.epochs: 20000, objective.reconstruction: revbce}
    measure: [neighbours.top1]
    curve: [25, 100, 300, 1000, 3000, 10000]
    variants:  # L_IP at 2/1024, L_FP at 2 x 0.005/784: the authors' weights, in the scales of eq. 2 and 3
      L_CL: {}
      L_CL + L_IP: {objective.inverse: 0.001953125}
      L_FP: {objective.contrastive: 0, objective.forward: 1.2755e-5}
      L_FP + L_IP: {objective.contrastive: 0, objective.forward: 1.2755e-5, objective.inverse: 0.001953125}
      L_CL + L_FP: {objective.forward: 1.2755e-5}
      L_CL + L_FP + L_IP: {objective.forward: 1.2755e-5, objective.inverse: 0.001953125}
  omniglot-weight:
    settings: {preset: omniglot}
    measure: [neighbours.top1]
    grid:  # 0, 0.01, 0.1, 1, 10 and 100 in the authors' scale
      objective.inverse: [0, 1.95e-5, 1.95e-4, 1.95e-3, 1.95e-2, 0.195]
  cifar10-weight:
    settings: {preset: cifar10}
    measure: [linear.top1, neighbours.top1]
    grid:  # 0, 0.003, 0.01, 0.03, 0.1 and 0.3 in the authors' scale
      objective.inverse: [0, 5.86e-6, 1.95e-5, 5.86e-5, 1.95e-4, 5.86e-4]
