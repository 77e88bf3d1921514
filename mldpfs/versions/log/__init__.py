"""A name's log and its history."""
