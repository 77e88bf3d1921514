"""Batches of documents that vary in length: sequence packing, padding and length buckets."""
