"""Import of files as rows."""
