"""Publishing versions and changing their lifecycle."""
