"""Encoding, searching, classifying and captioning with any `Embedder`. Nothing from here down imports torch."""
