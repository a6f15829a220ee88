"""From files to batches: source -> records -> sampler -> pairs."""
