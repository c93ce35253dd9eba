"""Datasets with ground truth, their protocols and metrics, and timing and inspection of the matcher."""
