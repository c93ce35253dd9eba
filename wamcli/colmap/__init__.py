"""COLMAP databases, models, mapping and pose estimation, and hloc's files. Only this package imports pycolmap."""
