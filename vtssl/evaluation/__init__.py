"""The evaluations, such as retrieval and the linear probe, and the statistics that they share."""
