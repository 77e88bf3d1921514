"""The object store interface and its back ends: a directory, S3, GCS, Azure, an mldpfs server or any fsspec URL."""
