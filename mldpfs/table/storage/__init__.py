"""Conversion between stored objects and Arrow rows."""
