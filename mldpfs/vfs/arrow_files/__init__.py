"""A table as a directory of Arrow files."""
