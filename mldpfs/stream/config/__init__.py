"""The options of a stream, and the values that describe its sources and phases."""
