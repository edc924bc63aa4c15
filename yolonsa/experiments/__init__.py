"""Dataset checks and sweeps over training configurations."""
