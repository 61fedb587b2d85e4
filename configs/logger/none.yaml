# No dashboard. The curves are always written to curves.csv.
