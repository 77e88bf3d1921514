"""The FUSE mount: the libfuse binding, the request handlers and the daemon."""
