"""Inference: the batched loop, its backends, media sources and active learning."""
