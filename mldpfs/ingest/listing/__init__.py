"""Listing and filtering the files of import sources."""
