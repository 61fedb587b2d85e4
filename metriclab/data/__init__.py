"""From files on disk to pixels: readers, the check, splits, decoding and transforms."""
