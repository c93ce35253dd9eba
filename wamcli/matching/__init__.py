"""Two images to their matches: reading, presets, passes, alignment, filters and verification."""
