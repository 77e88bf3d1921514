"""Middleware, error mapping and response helpers."""
