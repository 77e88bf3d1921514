"""Sorted indexes and key lookup."""
