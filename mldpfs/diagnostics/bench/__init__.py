"""`mldpfs bench`: measures a dataset on this machine and names the bottleneck."""
