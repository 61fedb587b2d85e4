"""`metriclab tune`: a sweep whose jobs are searches for each method's best settings."""
