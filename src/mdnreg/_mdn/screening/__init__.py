"""Fast regressions of the targets, which show the inputs that affect the density, and how."""
