PYTHON ?= $(shell command -v python3.15 || echo python3)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt $(PIP_ARGS)

.PHONY: demo test lint bench soak pins

demo: .venv/installed
	$(BIN)/calibd demo $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

soak: .venv/installed-dev
	SOAK=full $(BIN)/pytest --numprocesses 2 --report-chars=P tests/system/soak $(ARGS)

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.speed $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pins:
	uv pip compile pyproject.toml --all-extras --universal --upgrade --python-version 3.15 --no-header --no-annotate \
		--quiet --output-file constraints.txt

# Depends on .python-version, so that an environment made for an earlier requirement is replaced.
.venv/created: .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || { \
		echo "calibd needs Python 3.15 or later; '$(PYTHON) --version' gives: $$($(PYTHON) --version 2>&1)"; \
		echo "Install it with 'uv python install 3.15', 'pyenv install 3.15' or from python.org, then run make again."; \
		echo "If it is not on PATH as python3.15, add PYTHON=/path/to/python to the command."; \
		exit 1; } >&2
	$(PYTHON) -m venv --clear .venv
	@touch $@

.venv/installed: pyproject.toml constraints.txt .venv/created
	$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt .venv/created
	$(INSTALL) --editable '.[dev,postgres]'
	@touch $@ .venv/installed
