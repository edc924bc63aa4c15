"""One module per verb, and the subpackages that implement them."""
