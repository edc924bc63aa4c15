"""Videos as a source of images: decoding, frame sampling, and the cache of sampled frames."""
