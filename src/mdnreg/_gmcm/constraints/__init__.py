"""The equations and orderings that all training rows satisfy, and that generated rows must too."""
