"""Read-only analysis of tables."""
