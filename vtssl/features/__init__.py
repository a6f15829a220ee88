"""The features of a whole data set, computed in batches, shared among processes and cached on disk."""
