"""From files to records: a reader for each format, and the training, validation and test splits."""
