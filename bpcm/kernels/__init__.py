"""The CPU's reduction and codec kernels. Numba compiles each one when it is first used."""
