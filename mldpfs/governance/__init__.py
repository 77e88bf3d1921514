"""Erasure, garbage collection, lineage and audit."""
