"""Planning a run, running its stages, and recording its results."""
