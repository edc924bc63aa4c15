"""Export formats, one module each, with quantisation and verification."""
