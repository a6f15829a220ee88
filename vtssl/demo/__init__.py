"""The synthetic data set of `vtssl demo`."""
