"""Run a function of all the tasks block by block, on threads, devices and processes.

The function is ordinary JAX code, in which every sum over tasks is marked (`marks`). It is traced
for one block and cut into stages at those sums (`graph`). Each stage is rewritten to hold the tasks
last in memory (`layout`, `rules`), and compiled (`stages`). A function that cannot be treated so
runs under plain `jax.jit` (`program`). `sweep` holds the blocks and runs either kind of program.

All of the library compiles through `compiled`. That keeps threads apart while they trace
(`tracing`), refuses to run where a fork has broken JAX (`backend`), and bounds memory (`cache`).
Compiled code (`executable`) is also kept for later processes (`disk`, `keys`).
"""
