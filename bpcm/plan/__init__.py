"""An algorithm records one rank's `Program`, which is compiled into a `Plan`: a table of steps."""
