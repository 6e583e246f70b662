"""`Run`, and the parts that only it needs."""
