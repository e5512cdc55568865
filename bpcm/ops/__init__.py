"""Turns a user's call into an operation: checks its arguments, picks a plan, builds a schedule."""
