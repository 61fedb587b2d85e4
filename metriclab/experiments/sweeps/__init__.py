"""Many runs in one folder: planning the jobs, launching them, and recording how each went."""
