"""Localizing query images in a sparse model."""
