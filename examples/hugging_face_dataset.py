"""Trains on a Hugging Face Dataset: python examples/hugging_face_dataset.py DATASET [SETTINGS]

DATASET is a name on the hub or a local folder, with an image column and a caption column. SETTINGS is a preset or a
YAML file.
"""

import sys

import datasets

import vtssl

rows = datasets.load_dataset(sys.argv[1], split="train").train_test_split(test_size=0.2, seed=0)
config = vtssl.Config.load(sys.argv[2] if sys.argv[2:] else "coco-frozen", {"out": "runs/hugging-face-dataset"})

run = vtssl.pretrain(config, dataset=rows["train"], val_dataset=rows["test"])

# A run does not store its data, so evaluation is given it again.
results = vtssl.evaluate(run, dataset=rows["train"], val_dataset=rows["test"])
print(f"Text-to-image recall at 5: {results['retrieval']['text_to_image_r5']:.2f}")
