"""The tasks. Each decides which records a run uses, how they become pairs (X, S), and which terms the loss has."""
