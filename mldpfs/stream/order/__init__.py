"""The order of an epoch, as pure functions. They are part of the format."""
