"""The `check` verb: dataset statistics and advice before training."""
