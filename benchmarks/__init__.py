"""Benchmarks of mldpfs against its peers. Run `python -m benchmarks --help`."""
