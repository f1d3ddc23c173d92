"""Refits of an `MDN` that continue from its current weights and priors."""
