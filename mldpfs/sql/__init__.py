"""SQL queries over references."""
