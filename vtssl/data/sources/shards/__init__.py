"""webdataset tars: packing them, indexing local ones, and streaming those behind URLs."""
