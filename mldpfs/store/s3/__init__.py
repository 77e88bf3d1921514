"""Stores on S3 and compatible services."""
