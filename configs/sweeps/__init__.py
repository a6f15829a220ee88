"""The sweeps that `vtssl sweep` knows by name."""
