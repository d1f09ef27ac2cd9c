# Each target builds the virtual environment that it needs.
PYTHON ?= python3
PYTHON_OLDEST ?= python3.10
PYTHON_ANNBATCH ?= python3.12
BIN := .venv/bin
WITH_LIBRARIES := tests/integrations tests/streams/test_libraries.py tests/examples tests/demo
PYTEST := pytest pytest-timeout pytest-xdist

.PHONY: test test-quick test-gpu lint docs demo bench test-compat test-oldest test-annbatch test-ffcv test-mosaic test-frameworks

.venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

# Most tests fork, which is slower in a process that has imported large libraries. So those tests run apart.
# A third process uses the time in which the others wait for their ranks.
test: .venv/.test
	$(BIN)/pytest -n 3 $(SELECT) $(addprefix --ignore=,$(WITH_LIBRARIES))
	$(BIN)/pytest -n 3 $(SELECT) $(WITH_LIBRARIES)

test-quick:
	$(MAKE) test SELECT='-m "not slow"'

test-gpu: .venv/.test
	LIGHTNING_SEEDS_TEST_GPU=1 $(BIN)/pytest -n 2 tests/gpu

lint: .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.docs
	PATH="$(CURDIR)/$(BIN):$$PATH" NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

demo: .venv/.demo
	$(BIN)/python -m lightning_seeds.demo --config configs/demo.yaml

bench: .venv/.bench
	$(BIN)/python -m tests.benchmarks

test-compat: test-oldest test-annbatch test-ffcv test-mosaic

# $(1): the interpreter; $(2): what to install. PYENV_VERSION lets a pyenv shim find that version.
define environment
	PYENV_VERSION=$(patsubst python%,%,$(filter python3.%,$(1))) $(1) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable . $(PYTEST) $(2)
	touch $@
endef

.venvs/oldest/.ready: pyproject.toml
	$(call environment,$(PYTHON_OLDEST),'lightning==2.4.0' 'pytorch-lightning==2.4.0' 'torch==2.4.0' 'numpy==1.26.0' dill pandas)

.venvs/annbatch/.ready: pyproject.toml
	$(call environment,$(PYTHON_ANNBATCH),'annbatch==0.3.1')

.venvs/ffcv/.ready: pyproject.toml
	@pkg-config --exists opencv4 libturbojpeg || \
		{ echo 'FFCV builds against OpenCV and libjpeg-turbo. On Debian: apt-get install pkg-config libopencv-dev libturbojpeg0-dev'; exit 1; }
	$(call environment,$(PYTHON),'ffcv==1.0.2' 'numba==0.68.*' opencv-python-headless pillow tbb)

.venvs/mosaic/.ready: pyproject.toml
	$(call environment,$(PYTHON),'mosaicml-streaming==0.13.0')

.venvs/frameworks/.ready: pyproject.toml tests/frameworks/requirements.txt
	$(call environment,$(PYTHON),--requirement tests/frameworks/requirements.txt)

test-oldest: .venvs/oldest/.ready
	.venvs/oldest/bin/pytest -n 2 tests/keys tests/generators tests/loading tests/plugin tests/released

test-annbatch: .venvs/annbatch/.ready
	.venvs/annbatch/bin/pytest tests/compat/test_annbatch.py

test-ffcv: .venvs/ffcv/.ready
	.venvs/ffcv/bin/pytest tests/compat/test_ffcv.py

test-mosaic: .venvs/mosaic/.ready
	.venvs/mosaic/bin/pytest tests/compat/test_mosaic.py

test-frameworks: .venvs/frameworks/.ready
	.venvs/frameworks/bin/pytest -n 2 tests/frameworks
