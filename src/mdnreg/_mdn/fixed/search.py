"""Coordinate ascent of the log evidence over the sizes, the basis width and the smoothness."""

from operator import attrgetter

from mdnreg._mdn.fixed import defaults
from mdnreg._mdn.fixed.candidate import Candidate, train_candidate
from mdnreg._mdn.fixed.search_space import Coordinate, SearchSpace, Settings


def search_settings(space: SearchSpace) -> Candidate:
    """Return the candidate with the highest log evidence that the search finds in `space`."""
    visited: set[Settings] = set()
    best = _select_start(space, visited)
    coordinates = space.list_free_coordinates()
    n_centers, width = Coordinate("n_centers"), Coordinate("width")
    min_gain = defaults.MIN_SWEEP_GAIN + defaults.MIN_SWEEP_GAIN_PER_ROW * space.sample.weight_sum
    for _ in range(defaults.MAX_SWEEPS):
        previous_log_evidence = best.log_evidence
        for coordinate in coordinates:
            if coordinate != n_centers:
                best = _search_coordinate(space, best, coordinate, visited)
        if best.log_evidence - previous_log_evidence < min_gain:
            break
    if n_centers not in coordinates:
        return best
    # The centers are searched last, because more of them make every later candidate expensive.
    for sweep in range(defaults.MAX_SWEEPS):
        start = best
        best = _search_coordinate(space, best, n_centers, visited, (1,) if sweep else (1, -1))
        # More centers can support narrower basis functions.
        if width in coordinates and best.settings.n_centers > start.settings.n_centers:
            best = _search_coordinate(space, best, width, visited, directions=(-1,))
        if best.log_evidence - start.log_evidence < defaults.CENTER_SWEEP_GAIN_FACTOR * min_gain:
            break
        # A much better basis gives narrower densities, which need more kernels.
        for coordinate in coordinates:
            if coordinate.name == "n_kernels":
                best = _search_coordinate(space, best, coordinate, visited, directions=(1,))
    return best


def _select_start(space: SearchSpace, visited: set[Settings]) -> Candidate:
    """Return the best of the starting points, and add them all to `visited`."""
    first, *others = space.list_initial_settings()
    visited.update([first, *others])
    best = train_candidate(space, first, space.build_design(first), None)
    for settings in others:
        candidate = train_candidate(space, settings, space.build_design(settings), best)
        best = max(best, candidate, key=attrgetter("log_evidence"))
    if narrow := space.make_narrow_settings(first):
        visited.add(narrow)
        # A wide basis that found no signal has a large alpha, which this start must not inherit.
        candidate = train_candidate(space, narrow, space.build_design(narrow), None)
        best = max(best, candidate, key=attrgetter("log_evidence"))
    return best


def _search_coordinate(
    space: SearchSpace,
    start: Candidate,
    coordinate: Coordinate,
    visited: set[Settings],
    directions: tuple[int, ...] = (-1, 1),
) -> Candidate:
    """Step in the first of `directions` that improves on `start`, while each step gains enough.

    Return the best candidate, and add all the settings that were considered to `visited`.
    """
    best, weight_sum = start, space.sample.weight_sum
    max_weights = min(
        defaults.MAX_WEIGHTS, defaults.BASE_WEIGHT_LIMIT + defaults.WEIGHTS_PER_ROW * weight_sum
    )
    for direction in directions:
        for settings in space.generate_steps(start.settings, coordinate, direction):
            if settings in visited:
                break
            visited.add(settings)
            design = space.build_design(settings)
            growth = design.n_weights / best.design.n_weights
            if growth > 1 and design.n_weights > max_weights:
                break
            candidate = train_candidate(space, settings, design, best)
            gain = candidate.log_evidence - best.log_evidence
            if gain > 0:
                best = candidate
            min_gain_per_row = defaults.MIN_STEP_GAIN_PER_ROW * max(growth, 1)
            if gain < defaults.MIN_STEP_GAIN + min_gain_per_row * weight_sum:
                break
        if best is not start:
            break
    return best
