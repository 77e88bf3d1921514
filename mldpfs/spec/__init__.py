"""References, manifests, blocks and packs as values. No I/O."""
