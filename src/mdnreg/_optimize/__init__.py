"""Optimizers, the evidence procedure and its linear algebra."""
