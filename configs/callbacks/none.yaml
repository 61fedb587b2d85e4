# No callbacks beside those that every run has.
