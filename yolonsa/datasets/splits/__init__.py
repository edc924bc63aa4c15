"""Selection of the training streams and validation splits."""
