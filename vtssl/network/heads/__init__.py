"""The networks that follow a tower: the projection G, and the predictors R of the forward-predictive term."""
