"""Conversion between external table formats and Arrow. Start at `read.read_tables` and `write.write_tables`."""
