"""Read and check the data of many tasks, and arrange it for the solvers, in NumPy and pandas.

A `Reader` (arrays.py, formula/) turns what the user passed into a `Table` (table.py), and `Tasks`
holds both. `Units` standardises the table. The gram solver then takes it as `ChunkedRows`
(layout.py), and the wide solver as `SparseRows` (sparse_rows.py).
"""
