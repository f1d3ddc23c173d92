"""Write the current format's missing fixtures: ``python -m tests.persistence.write_fixtures``.

The fixtures of a released format represent users' files, so they are never written again.
"""

import hashlib
import sys

import numpy as np

from mdnreg import save
from mdnreg._persistence import archive
from tests.persistence.cases import (
    CURRENT_FIXTURE_NAMES,
    FIXTURE_DIRECTORY,
    get_fitted_model,
    make_queries,
    make_table,
)

# The result of `compute_fixture_digest` for each released format version. Add an entry when a
# format is released, and never change one.
RELEASED_DIGESTS = {1: "93ff4e167940bc55d27ab38dfea924b3120b807a7519afe494d108f180d1f824"}


def compute_fixture_digest(directory):
    """Return the SHA-256 of the names and contents of the models and stored results."""
    digest = hashlib.sha256()
    paths = [*directory.glob("*.mdnreg"), *directory.glob("*.npz")]
    for path in sorted(paths, key=lambda path: path.name):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


def write_missing_fixtures(fixture_directory, case_names):
    """Fit and save each case that has no file, with its results. A released format is an error."""
    directory = fixture_directory / f"format-{archive.VERSION}"
    if archive.VERSION in RELEASED_DIGESTS:
        sys.exit(
            f"Format {archive.VERSION} is released, so {directory} must not be written. Restore "
            "a missing file from git, or raise archive.VERSION to change the format."
        )
    directory.mkdir(parents=True, exist_ok=True)
    rows = make_table()[:20]
    for name in case_names:
        if not (path := directory / f"{name}.mdnreg").exists():
            model = get_fitted_model(name)
            queries, _ = make_queries(name, model, rows)
            results = {key: query() for key, query in queries.items()}
            np.savez(path.with_suffix(".npz"), rows=rows.to_records(index=False), **results)
            save(model, path)


if __name__ == "__main__":
    write_missing_fixtures(FIXTURE_DIRECTORY, CURRENT_FIXTURE_NAMES)
