"""A help desk that answers from its articles."""
