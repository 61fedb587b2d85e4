"""The stored formats: what a run folder and a saved model hold."""
