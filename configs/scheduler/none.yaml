# No scheduler, and so no warm-up.
