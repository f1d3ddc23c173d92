"""Look up SciPy's continuous distribution families by name."""

from functools import cache
from typing import Any

lazy from scipy import stats

from mdnreg._utils.scipy_distributions import format_scipy_name, is_scipy_family


@cache
def _get_families() -> dict[str, Any]:
    members = vars(stats).items()
    return {name: member for name, member in members if isinstance(member, stats.rv_continuous)}


def find_family(name: str) -> Any:
    if name not in _get_families():
        raise ValueError(f"{name!r:.60} is not a continuous distribution of the installed SciPy.")
    return _get_families()[name]


def create_family(name: str) -> Any:
    """Return a new instance of a family, without any state that was set on SciPy's own."""
    family = find_family(name)
    return family.freeze(*[1] * family.numargs).dist


def get_family_name(family: Any) -> str:
    """Return the name from which `create_family` restores `family`, or raise TypeError."""
    name = format_scipy_name(family)
    if not is_scipy_family(family) or type(family) is not type(_get_families().get(name)):
        reason = "is not a continuous family that scipy.stats has by name, such as gamma"
    elif changes := _find_changed_settings(family):
        reason = f"has the setting {changes[0]}"
    else:
        return name
    raise TypeError(
        f"a model file stores only the name and the parameters of a SciPy distribution, and {name} "
        f"{reason}. Use pickle for this model."
    )


def _find_changed_settings(family: Any) -> list[str]:
    """Describe each public number or string attribute that differs from the family's default."""
    default = create_family(family.name)
    return [
        f"{name}={value!r}"
        for name, value in vars(family).items()
        if name[0] != "_"
        and isinstance(value, str | int | float)
        and repr(value) != repr(getattr(default, name, None))
    ]
