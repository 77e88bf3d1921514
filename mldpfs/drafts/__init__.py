"""Drafts: pending row changes in a database, from many writers."""
