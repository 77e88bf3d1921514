"""The log of a name: commit, resolve and lifecycle."""
