"""Credit as something to look at: in a notebook, a terminal, a figure, a page or a table."""
