"""What can be computed again, kept on disk: private, checksummed, bounded, and never needed."""
