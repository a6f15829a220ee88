"""From records to batches: the samplers, and the loader that runs a task's collator in worker processes."""
