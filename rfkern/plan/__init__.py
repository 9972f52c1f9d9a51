"""Turns a method and a grid into a table of coefficients."""
