"""The image transform: decode, crop, resize and flip."""
