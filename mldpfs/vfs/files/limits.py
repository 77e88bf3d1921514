"""The memory limit of a tree's indexes."""

import os

# Applies to the path index and to the extent index separately. Past it, most random reads reload a shard.
MAX_INDEX_BYTES = max(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") // 32, 384 << 20)
