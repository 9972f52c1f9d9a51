"""The mathematics: interpolations, predictions, flows, grids and methods."""
