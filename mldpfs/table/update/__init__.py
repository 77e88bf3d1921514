"""Changing stored rows and columns."""
