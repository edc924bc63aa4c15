"""The `compare` and `sweep` verbs: grids of training trials and their ranking."""
