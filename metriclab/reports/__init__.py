"""Tables, plots and pages, made from run folders and nothing else."""
