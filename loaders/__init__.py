"""Thin adapters from `mldpfs.Stream` to the training frameworks."""
