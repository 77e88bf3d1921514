"""A view as a read-only file tree, for the mount, export and fsspec."""
