"""The fused CPU kernels. They read a tensor's memory directly, and run no torch op.

`backend` finds the memory, `calls` writes a job and reads its result, `threads` runs it, and
`compiler` builds the workers in `kernels` from the vector loops in `passes`. numba is
imported at the first compilation.
"""
