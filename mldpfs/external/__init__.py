"""Files outside any store: import sources and link targets."""
