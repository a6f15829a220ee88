"""What is likely to be wrong with a data set, judged from its embeddings alone."""
