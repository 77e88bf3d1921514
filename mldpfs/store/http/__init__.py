"""A read-only store behind an mldpfs server."""
