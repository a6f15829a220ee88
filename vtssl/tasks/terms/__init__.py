"""The terms of the loss as the trainer runs them. Their formulas, as plain functions, are in `vtssl.objectives`."""
