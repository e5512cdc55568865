"""Lanes between ranks: the interface in `lane`, and one package for each transport."""
