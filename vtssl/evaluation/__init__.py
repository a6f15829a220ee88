"""What a model's features are worth: the linear probe and retrieval."""
