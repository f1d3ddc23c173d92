"""Mixtures over several targets, and sampling from any mixture."""

include "mixture_nd/posterior.pxi"
include "mixture_nd/modes.pxi"
include "mixture_nd/sampling.pxi"
