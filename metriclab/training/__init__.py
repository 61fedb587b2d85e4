"""The Lightning module and data module, with their callbacks and learning-rate schedules."""
