"""Image decoding and discovery, list and pose files, and atomic outputs with overwrite protection."""
