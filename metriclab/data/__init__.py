"""From files on disk to batches: readers, the check, splits, decoding, transforms and sampling."""
