"""Chooses the settings that the user left open, for `backbone=auto` and `time_limit`."""
