"""BPCM beside its peers. `make bench` runs all sections; `make bench ARGS=node` runs one."""
