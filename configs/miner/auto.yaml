# The miner that the loss's own file names as default_miner.
