"""Backbones from timm and transformers, each with its pooling."""
