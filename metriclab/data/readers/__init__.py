"""One reader for each layout on disk. All of them return `Samples`."""
