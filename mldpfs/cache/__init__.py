"""Verified reads: the local disk first, then the store."""
