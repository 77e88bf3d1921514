"""The implementations of `mldpfs doctor` and `mldpfs bench`."""
