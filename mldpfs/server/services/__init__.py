"""The state and computation behind the routes."""
