"""Batches in a repeatable order, split over ranks and workers."""
