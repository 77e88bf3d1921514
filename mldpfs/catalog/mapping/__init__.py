"""Running the function of `Dataset.map`: worker processes, checkpoints and the identity of a function."""
