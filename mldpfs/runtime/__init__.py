"""Threads, fork safety, memory and in-process caches."""
