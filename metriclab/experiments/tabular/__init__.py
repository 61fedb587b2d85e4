"""`metriclab fit`: LMNN and the alternating forests on a table."""
