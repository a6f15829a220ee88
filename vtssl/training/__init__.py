"""The training loop and its step, with checkpoints, resuming and logging."""
