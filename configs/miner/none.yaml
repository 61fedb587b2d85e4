# No miner: for losses that score classes, and for those that do their own mining.
