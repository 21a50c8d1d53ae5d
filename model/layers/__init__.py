"""The parts that networks and predictors are made of."""
