title: "Figure 7: what serves as the signal, on Omniglot"
seeds: [0, 1, 2, 3, 4]
settings: {preset: omniglot}
measure: [neighbours.top1]
curve: [25, 100, 300]
variants:
  another drawing: {data.pairs: same_class}
  the same drawing: {data.pairs: same_drawing}
