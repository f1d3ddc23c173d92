PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# DATA is a directory of real data sets (see docs/benchmarks.md); WIND is london_wind.csv.gz.
DATA_OPTION := $(if $(DATA),--data="$(abspath $(DATA))")
# Directories count too, since deleting a file changes only its directory.
SOURCES := pyproject.toml meson.build meson.options $(shell find src -not -path '*__pycache__*')
# WHEEL is a wheel to use in place of a build of the working tree.
PACKAGE := $(VENV)/.installed-$(if $(WHEEL),wheel,source)
INSTALL := $(BIN)/python -m pip install --quiet
# For tools that start other tools.
WITH_BIN := PATH="$(abspath $(BIN)):$$PATH"
SNAPSHOT := $(abspath build/snapshot)

# "true" unless Python is free-threaded, where Cython cannot use the limited API.
USES_LIMITED_API = $(shell $(BIN)/python -c \
  'import sys; print("false" if "t" in sys.abiflags else "true")')

.PHONY: demo test test-wheel test-docs lint docs paper bench wheel embedding sanitize snapshot check-tools

demo: $(VENV)/.group-examples $(PACKAGE)
	$(BIN)/python examples/wind_direction.py $(WIND)

test: $(VENV)/.group-test $(PACKAGE)
	$(BIN)/python -m pytest $(DATA_OPTION) $(ARGS)

# These two divide the tests of `make test` between them.
test-wheel: $(VENV)/.group-test $(PACKAGE)
	$(BIN)/python .ci/run_wheel_tests.py $(DATA_OPTION) $(ARGS)

test-docs: $(VENV)/.group-test $(PACKAGE)
	$(BIN)/python -m pytest tests/test_docs.py

lint: $(VENV)/.group-lint $(PACKAGE)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(WITH_BIN) cython-lint src examples/embedding
	$(BIN)/mypy

docs: $(VENV)/.group-docs $(PACKAGE)
	rm -rf build/site docs/api
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/site

paper: $(VENV)/.group-examples $(PACKAGE)
	$(BIN)/python examples/reproduce_mdn_paper.py
	$(BIN)/python examples/reproduce_copula_paper.py

bench: $(VENV)/.group-bench $(PACKAGE)
	$(BIN)/python -m pytest bench $(DATA_OPTION) $(ARGS)

wheel: $(VENV)/.group-wheel snapshot
	rm -rf build/dist dist
	$(BIN)/python -m build --outdir build/dist "$(SNAPSHOT)" \
	  -Csetup-args=-Dpython.allow_limited_api=$(USES_LIMITED_API)
	$(WITH_BIN) auditwheel repair --wheel-dir dist build/dist/*.whl
	mv build/dist/*.tar.gz dist
	if $(USES_LIMITED_API); then $(BIN)/abi3audit --strict --summary dist/*.whl; fi

embedding: $(VENV)/.group-embedding $(PACKAGE)
	$(WITH_BIN) $(INSTALL) --no-build-isolation --no-deps examples/embedding/
	$(BIN)/python -m pytest examples/embedding

# SET is the instruction set to check, and FUZZ the number of calls to each routine.
SET ?= baseline
FUZZ ?= 200
# The depth of the allocation stacks in a report. They find no fault, and slow Python by half.
MALLOC_FRAMES ?= 0
# Without optimization, the excluded tests would add minutes. Others cover the same routines.
SLOW_SANITIZED_TESTS = \
  "test_joint_warped.py::test_logpdf_equals_fused_log_density" \
  "test_many_kernels.py::test_repeating_kernels_changes_no_result[360" \
  "test_many_kernels.py::test_repeating_kernels_changes_no_result[None-3" \
  "test_properties.py::test_results_are_equivariant"
SANITIZED_TESTS ?= tests/core tests/distributions tests/test_*special*.py \
  tests/gmcm/test_copula.py --ignore=tests/distributions/test_mode_defaults.py \
  $(addprefix --deselect=tests/distributions/,$(SLOW_SANITIZED_TESTS))
SANITIZED_PYTHON = PYTHONPATH="$(abspath build/sanitized)" PYTHONMALLOC=malloc \
  LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:malloc_context_size=$(MALLOC_FRAMES) \
  UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 "$(abspath $(BIN))/python"
sanitize: $(VENV)/.group-test $(PACKAGE) snapshot
	rm -rf build/sanitized
	$(INSTALL) --no-deps --target build/sanitized "git+file://$(SNAPSHOT)" \
	  $(addprefix -Csetup-args=-D, instruction_sets=$(SET) bounds_checks=true optimization=0 \
	    b_sanitize=address,undefined b_lundef=false c_args=-g1)
	FUZZ=$(FUZZ) $(SANITIZED_PYTHON) -m pytest --capture=sys $(SANITIZED_TESTS)
	directory=$$(mktemp -d) && trap 'rm -rf "$$directory"' EXIT && cd "$$directory" && \
	  $(SANITIZED_PYTHON) "$(CURDIR)/.ci/fit_each_model.py"

# One run of pip for all checks, which can then run in parallel.
CHECK_GROUPS := test lint docs embedding
check-tools: $(VENV)/.ready
	$(INSTALL) $(addprefix --group=,$(CHECK_GROUPS))
	touch $(addprefix $(VENV)/.group-,$(CHECK_GROUPS))

# meson packs only what git has committed, so this commits the working tree to a scratch repository.
snapshot:
	rm -rf "$(SNAPSHOT)"
	git init --quiet "$(SNAPSHOT)"
	git --git-dir="$(SNAPSHOT)/.git" --work-tree=. add --all
	git -C "$(SNAPSHOT)" -c user.name=make -c user.email= commit --quiet --no-gpg-sign -m Snapshot
	git -C "$(SNAPSHOT)" checkout --quiet .

$(VENV)/.ready:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=26.2"
	touch $@

$(VENV)/.group-%: pyproject.toml $(VENV)/.ready
	$(INSTALL) --group $*
	touch $@

$(PACKAGE): $(or $(WHEEL),$(SOURCES)) $(VENV)/.ready
	rm -f $(VENV)/.installed-*
	$(BIN)/python -m pip uninstall --quiet --quiet --yes mdnreg
	$(INSTALL) $(or $(WHEEL),.)
	touch $@
