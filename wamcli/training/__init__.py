"""Labels, training pair sources, losses and the two training loops."""
