"""One loop, one step, one checkpoint format."""
