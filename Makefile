# Every target first installs what it needs. See docs/develop/testing.md.

PYTHON ?= python3
# Test processes. Each may run a guest, which takes one core and up to 3 GiB.
JOBS ?= 2
# A marker whose tests to leave out, such as `companion`.
WITHOUT ?=
SUITE ?= trixie

LEFT_OUT := $(if $(WITHOUT), and not $(WITHOUT))
BIN := .venv/bin
MAKE_VENV := test -x $(BIN)/pip || $(PYTHON) -m venv .venv
PYTEST := $(BIN)/pytest --numprocesses=$(JOBS) --dist=worksteal --durations=10
SHELL_SCRIPTS := .ci/run scripts/build-deb scripts/checkpatch scripts/install-packages \
	packaging/debian/postinst packaging/debian/prerm \
	$(shell find rewriter verify tests kernel-config -name '*.sh')

.PHONY: test test-in quick accept survey bench lint demo deb kernel kernel-deb setup clean

test: lint
	$(PYTEST) -m "not accept$(LEFT_OUT)"

# The same in a debootstrap root of SUITE, which takes root.
test-in: setup
	PYTHONPATH=tests $(BIN)/python scripts/in_root.py $(SUITE) make test JOBS=$(JOBS) WITHOUT=$(WITHOUT)

quick: lint
	$(PYTEST) -m "not kernel and not accept"

accept: setup
	$(PYTEST) -m "accept$(LEFT_OUT)"

# Every kernel in Debian's archive, or those named in ONLY. With KEEP=1, one that has passed is not
# tried again after a change to the source. See docs/use/kernels.md.
survey: setup
	@PYTHONPATH=tests $(BIN)/python -m survey --jobs=$(JOBS) $(if $(KEEP),--keep-passed) $(ONLY)

bench: setup
	@PYTHONPATH=tests $(BIN)/python -m bench $(ONLY)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache
	shellcheck $(SHELL_SCRIPTS)
	scripts/checkpatch

demo: .venv/installed-for-demo
	@PYTHONPATH=tests $(BIN)/python scripts/demo.py

deb: build/packages-installed-for-deb
	$(MAKE_VENV)
	scripts/build-deb dist

kernel: setup
	kernel-config/build.sh build/kernel

# A package for production, of the server configuration or of the one in CONFIG. With CONFINE=1 it
# confines the modules. POLICIES is a directory of stored policies. See docs/companion/server.md.
kernel-deb: setup
	kernel-config/build.sh $(if $(CONFIG),--config "$(CONFIG)",--server) \
		$(if $(CONFINE),--confine) $(if $(POLICIES),--policies "$(POLICIES)") build/kernel-server
	kernel-config/package.sh build/kernel-server dist

# Tests start the program thousands of times, and Python may have been told to cache nothing.
setup: .venv/installed build/debian/linux-source-6.12.done
	@$(BIN)/python -m compileall -q rewriter verify

# For scripts/checkpatch.
build/debian/linux-source-6.12.done: | .venv/installed
	PYTHONPATH=tests $(BIN)/python -c 'from support.kernels import apt; apt.unpack("linux-source-6.12")'

build/packages-installed: scripts/install-packages
	scripts/install-packages
	@mkdir -p $(@D) && touch $@

build/packages-installed-for-%: scripts/install-packages
	scripts/install-packages $*
	@mkdir -p $(@D) && touch $@

.venv/installed: pyproject.toml | build/packages-installed
	$(MAKE_VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

.venv/installed-for-demo: pyproject.toml | build/packages-installed-for-demo
	$(MAKE_VENV)
	$(BIN)/pip install --quiet --no-compile --editable .
	@# 33 MB that only a C linker could use.
	rm -f .venv/lib/python*/site-packages/unicorn/lib/libunicorn.a
	@touch $@

clean:
	rm -rf build dist .venv
