"""The towers: backbones from timm and transformers, each with its preprocessing and pooling."""
