"""From an algorithm's function to one rank's table of steps."""
