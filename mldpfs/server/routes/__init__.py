"""The REST and store routes."""
