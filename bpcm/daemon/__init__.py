"""The per-node daemon. It assigns rails, bandwidth and cores to jobs, but carries no job data."""
