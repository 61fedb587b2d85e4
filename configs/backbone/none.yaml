# No backbone: the data is vectors already.
