"""What a stream omits on request: rows that a transform rejects, and whole steps."""
