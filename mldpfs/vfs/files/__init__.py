"""A dataset of files as its original directory tree."""
