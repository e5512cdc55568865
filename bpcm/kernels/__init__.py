"""Element-wise reductions, compiled for each dtype and op when first used."""
