# make          builds build/kilter, the library and the tests
# make demo     trains, kills a process of each role, and shows that the model is unchanged
# make test     runs test-core (the unit and end-to-end tests), test-python and test-k8s
# make test-frameworks
#               runs PyTorch, TensorFlow, PaddlePaddle and JAX under the launcher; it installs 4 GB
# make bench    measures, beside PyTorch; BENCH="recovery --quick" chooses (BENCH=--help lists)
# make soak     puts one job through FAULTS=1000 mixed faults; SEED=N varies them
# make lint     checks the code; FILES="..." checks only those. `make format` mends the layout
# make install  installs under PREFIX
# make deb      builds dist/kilter_*.deb
# make wheel    builds dist/kilter-*.whl
#
# On Debian and Ubuntu each first installs the packages that it lacks; elsewhere it names them.

BUILD ?= build
PREFIX ?= /usr/local
# The system's own Python is the one that sees the system's packages.
PYTHON ?= $(firstword $(wildcard /usr/bin/python3) python3)
JOBS ?= $(shell nproc)

export PYTHON
export KILTER_BIN = $(abspath $(BUILD))/kilter

has_sanitizers = grep -q '^KILTER_SANITIZE:STRING=.' $(BUILD)/CMakeCache.txt
# usage: $(call skip,REASON). In CI it fails, unless .ci/may-skip allows it.
skip = { "$${KILTER_SKIP_CHECK:-true}" "make $@" "$1" && echo "make $@ skips tests: $1"; }

all: $(BUILD)/build.ninja
	@cmake --build $(BUILD)

$(BUILD)/build.ninja: $(if $(CMAKE_FLAGS),FORCE)
	@scripts/packages build
	cmake -S . -B $(BUILD) -G Ninja $(CMAKE_FLAGS)

needs-%: FORCE
	@scripts/packages build $*

demo: needs-demo $(BUILD)/build.ninja
	@cmake --build $(BUILD) --target kilter
	@$(PYTHON) scripts/demo

test: test-core test-python test-k8s

test-core: needs-test all
	@scripts/watch-tools || $(call skip,scripts/watch-tools could not install its tools)
	@scripts/parquet-tools || $(call skip,scripts/parquet-tools could not install its tools)
	@scripts/s3-tools || $(call skip,scripts/s3-tools could not install MinIO)
	@scripts/predictor-tools || $(call skip,scripts/predictor-tools could not install its tools)
	cd $(BUILD) && ctest --output-on-failure --no-tests=error --parallel $(JOBS)
	@sed -n 's/^\[  SKIPPED \] test_/Skipped unit test: test_/p' $(BUILD)/Testing/Temporary/LastTest.log | sort -u
	$(PYTHON) -m pytest --numprocesses 4 --timeout 600 $(PYTEST_FLAGS) tests/scripts tests/e2e

# scripts/torch-env exits with 3 if it has no way to get PyTorch. The tests that do without it then still run.
# A Python of the user's own may lack the plugins, and then runs the tests one at a time.
test-python: needs-test needs-wheel $(if $(wildcard /etc/debian_version),needs-deb) all
	@if $(has_sanitizers); then \
		$(call skip,Python cannot load a library built with sanitizers); \
	else \
		python=$$(scripts/torch-env) || { [ $$? = 3 ] && $(call skip,there is no PyTorch) && python=$(PYTHON); } && \
		{ ! "$$python" -c 'import xdist, pytest_timeout' 2>/dev/null || flags="--numprocesses 3 --dist loadgroup --timeout 900"; } && \
		"$$python" -m pytest $$flags $(PYTEST_FLAGS) tests/python; \
	fi

# These tests mostly wait, so more of them run at once than there are cores.
test-k8s: needs-test all
	@scripts/s3-tools || $(call skip,scripts/s3-tools could not install MinIO)
	@if $(has_sanitizers); then \
		$(call skip,the Kubernetes tests run on the build without sanitizers); \
	else \
		$(PYTHON) -m pytest --numprocesses 6 --timeout 600 $(PYTEST_FLAGS) tests/k8s; \
	fi

test-frameworks: needs-test all
	@scripts/torch-env >/dev/null && scripts/frameworks-env >/dev/null
	$(PYTHON) -m pytest --timeout 600 $(PYTEST_FLAGS) tests/k8s/frameworks.py

bench: needs-bench $(BUILD)/build.ninja
	@cmake --build $(BUILD) --target kilter allocate http_load table_worker queue_worker step_worker fake_workers slow_kilter
	@$(PYTHON) -m bench $(BENCH)

soak: needs-test $(BUILD)/build.ninja
	@cmake --build $(BUILD) --target kilter counting
	@KILTER_SOAK_FAULTS=$(or $(FAULTS),1000) KILTER_SOAK_SEED=$(or $(SEED),1) \
		$(PYTHON) -m pytest --quiet --capture=no tests/e2e/test_soak.py

lint: needs-lint $(BUILD)/build.ninja
	@cmake --build $(BUILD) --target build.ninja
	@BUILD=$(BUILD) scripts/lint $(FILES)

format: needs-lint
	@scripts/lint --format $(FILES)

install: all
	cmake --install $(BUILD) --prefix $(PREFIX)
	@if [ -z "$(DESTDIR)" ] && [ -w /etc/ld.so.cache ]; then /sbin/ldconfig; fi

deb: needs-deb all
	cpack --config $(BUILD)/CPackConfig.cmake -B $(BUILD)/deb
	@mkdir -p dist && mv -v $(BUILD)/deb/*.deb dist

wheel: needs-wheel
	$(PYTHON) -m venv $(BUILD)/pip
	$(BUILD)/pip/bin/pip wheel --no-deps --wheel-dir dist .

clean:
	rm -rf $(BUILD)

.PHONY: all demo test test-core test-python test-k8s test-frameworks bench soak lint format install deb wheel clean FORCE
.NOTPARALLEL: # the packages come first; Ninja builds in parallel anyway
