"""From files to batches: sources give records, a sampler draws them, and a collator makes pairs of them."""
