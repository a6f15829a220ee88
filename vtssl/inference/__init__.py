"""Using a model: searching images, and classifying them."""
