"""The evidence that a run gives for its result, with or without target val labels."""
