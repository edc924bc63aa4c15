"""HTML reports, plots, annotated images and progress output."""
