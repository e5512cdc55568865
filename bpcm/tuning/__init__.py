"""Which algorithm and settings an operation gets."""
