"""Image statistics: near-duplicates and colour histograms."""
