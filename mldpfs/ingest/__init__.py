"""Import: listing sources, and storing their files or rows."""
