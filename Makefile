PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install demo test lint

install: .venv/installed

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

# On Linux, PyPI's torch brings gigabytes of CUDA. Without a GPU, take the CPU build first.
.venv/installed: pyproject.toml .venv/pyvenv.cfg
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		$(BIN)/pip install -q --upgrade --retries 1 torch --index-url https://download.pytorch.org/whl/cpu || \
		echo "PyTorch's index gave no CPU build, so torch comes from PyPI."; \
	fi
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/stereo_pair.py demo
	$(BIN)/wam match demo/left.png demo/right.png -o demo/matches.npz --plot demo/matches.png

# Processes of one thread each use the cores better than torch's threads do on small images.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n logical --maxprocesses 4 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy wamcli
	$(BIN)/lint-imports
