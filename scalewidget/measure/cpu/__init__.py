"""The fused CPU kernels. They read a tensor's memory directly, and call nothing in torch.

`calls` writes a job and reads its result, `threads` runs it, and `compiler` builds the workers
in `kernels` from the vector loops in `passes`. Only the last two, and `vectors`, import numba.
"""
