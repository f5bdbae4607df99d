"""Reading, checking and laying out the rows of many tasks. NumPy and pandas only."""
