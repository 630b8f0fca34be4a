"""File formats: tables, images, caches and results."""
