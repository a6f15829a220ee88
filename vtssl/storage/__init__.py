"""What vtssl keeps on disk: the folder of a run, and stores of features."""
