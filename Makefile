PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
NATIVE := $(shell find native tests/native -name '*.cpp' -o -name '*.h')
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
EDITABLE := PATH="$(abspath $(BIN)):$$PATH" $(INSTALL) --no-build-isolation --editable '.[dev]'
# Most tests keep one core busy, so two run at once, with idle threads asleep instead of spinning.
WORKERS := 2
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal

.PHONY: install test test-slow test-triton demo lint format sanitize sanitize-memory sanitize-threads \
	cross cross-builds systems clean

install: $(VENV)/.installed

$(VENV)/.tools: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=23.1' torch scikit-build-core nanobind cmake ninja
	touch $@

$(VENV)/.installed: $(VENV)/.tools pyproject.toml CMakeLists.txt $(NATIVE)
	$(EDITABLE) -Cbuild-dir=build/native $(BUILD_FLAGS)
	touch $@

test: install
	$(PYTEST) -m "not slow"

# A Ray cluster, the server under load, the examples, the benchmarks and statistical tests.
test-slow: install
	$(PYTEST) -m slow $$(grep -rl --include='*.py' 'mark\.slow' tests)

# The GPU's kernels in Triton's interpreter, which is too slow for the larger recall tests.
test-triton: install
	TRITON_INTERPRET=1 $(PYTEST) tests/ops/backends/test_gpu.py
	TRITON_INTERPRET=1 FOVEAL_TRITON=1 $(PYTEST) -W ignore::RuntimeWarning tests/ops/test_recall.py \
		-k "portable and not (gaussian or edits or hostile or most_keys or cancel)"

demo: install
	$(BIN)/python examples/python_reference.py | $(BIN)/foveal ask - --model $(DEMO_MODEL) \
		--max-new-tokens 80 -q "What does the assert statement do?"

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) benchmarks/*.cpp

format: install
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(NATIVE) benchmarks/*.cpp

sanitize: sanitize-memory sanitize-threads

# The thread pool's tests under ThreadSanitizer, which cannot start if addresses are very random.
sanitize-threads: $(VENV)/.tools
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/cmake -S . -B build/tsan -G Ninja --log-level=WARNING \
		-DFOVEAL_SANITIZE=thread -DFOVEAL_WERROR=ON -DFOVEAL_PYTHON=OFF -DFOVEAL_TESTS=ON
	$(BIN)/cmake --build build/tsan --target pool_test
	setarch --addr-no-randomize build/tsan/tests/native/pool_test

.PHONY: sanitize-build
sanitize-build: build/asan/.built

build/asan/.built: $(VENV)/.installed
	PATH="$(abspath $(BIN)):$$PATH" $(INSTALL) --no-build-isolation --no-deps --upgrade . \
		--target build/asan/site -Cbuild-dir=build/asan/native -Cinstall.strip=false \
		-Ccmake.define.FOVEAL_SANITIZE=address
	touch $@

# The kernels' tests under AddressSanitizer, on a build of their own. Needs GCC on Linux. The
# portable kernel reads and writes what avx2 does, and is the slowest. Keeping no stack for each
# allocation finds the same faults sooner.
sanitize-memory: sanitize-build
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 OMP_WAIT_POLICY=PASSIVE \
		$(BIN)/python .ci/sanitized.py build/asan/site \
		tests/ops tests/hf/test_fused.py tests/memory/test_experts.py tests/memory/test_forecast.py \
		tests/models/test_native.py tests/engine/test_forgetting.py \
		-m "not pretrained" $(if $(filter x86_64,$(shell uname -m)),-k "not portable")

# The kernels from other compilers, and for Arm in an emulator. Needs Linux on x86-64, and Debian's
# g++-aarch64-linux-gnu, clang and qemu-user or their like.
cross: install cross-builds
	VENV=$(VENV) WORKERS=$(WORKERS) .ci/cross

cross-builds: $(VENV)/.tools
	VENV=$(VENV) .ci/cross-builds

# Builds for macOS and Windows, and tests the second under Wine. Needs Linux on x86-64, wine and
# micromamba. It takes too long for CI.
systems: install
	$(INSTALL) uv ziglang
	VENV=$(VENV) .ci/systems

clean:
	rm -rf $(VENV) build dist
