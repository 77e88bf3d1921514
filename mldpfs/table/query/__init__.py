"""Selecting rows and columns."""
