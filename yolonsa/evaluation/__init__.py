"""Detection matching, average precision and confidence intervals."""
