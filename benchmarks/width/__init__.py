"""Every command and public call, on three sizes of several shapes of data."""
