# Each target sets up what it needs. ARGS goes to pytest or to the benchmarks: make bench ARGS="loader --quick"
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(PATH):$(CURDIR)/.tools/bin

TEST_PROGRAMS := fusermount3 rsync minio weed nginx chromium curl initdb azurite-blob
# The tests that run at the lower bounds of pyproject.toml, and the extras that they need.
CORE_TESTS := $(addprefix tests/,runtime arrow spec external cache formats sql images/test_metadata.py images/test_streamed.py \
	$(addprefix store/test_,s3_config.py s3_errors.py store_contract.py) \
	$(addprefix table/test_,dictionaries.py dictionary_overflow.py edit.py index.py json_fields.py) \
	versions/test_stored_keys.py catalog/test_packages.py catalog/test_splits.py drafts/test_drafts.py \
	governance/test_lifecycle.py ingest/test_remote.py ingest/test_tables.py vfs/test_export.py vfs/test_files.py \
	$(addprefix stream/test_,checkpoint.py columns.py spec.py) \
	$(addprefix api/test_,filesystem.py search.py write.py) \
	server/test_rest.py cli/test_commands.py faults/test_format_1.py)
CORE_EXTRAS := images server postgres

.PHONY: test test-lower-bounds faults demo lint bench venv fuse test-requirements

test: test-requirements
	$(BIN)/pytest $(ARGS)

# CI is unset because tests that need a training framework skip here. `make test` runs them.
test-lower-bounds: .venv-lower-bounds/installed
	CI= .venv-lower-bounds/bin/pytest $(CORE_TESTS) $(ARGS)

test-requirements: venv
	@scripts/install-programs $(TEST_PROGRAMS) || echo "Tests that need a missing program will skip." >&2
	@$(BIN)/python scripts/download-models || echo "Tests that need a pretrained model will skip." >&2

faults: test-requirements
	LONG_FAULTS=1 $(BIN)/pytest tests/faults --timeout=0 $(ARGS)

demo: venv fuse
	$(BIN)/python examples/demo.py

lint: venv
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: venv fuse
	scripts/install-programs minio rclone s3fs openssl
	$(BIN)/python -m benchmarks $(ARGS)

venv: .venv/installed

.venv/installed: requirements-dev.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@

.venv-lower-bounds/installed: .venv/installed
	$(PYTHON) -m venv .venv-lower-bounds
	$(BIN)/python scripts/print-lower-bounds $(CORE_EXTRAS) > .venv-lower-bounds/requirements.txt
	grep -E '^(hypothesis|polars|psutil|pytest)' requirements-dev.txt >> .venv-lower-bounds/requirements.txt
	.venv-lower-bounds/bin/pip install --quiet -r .venv-lower-bounds/requirements.txt 'pandas<3' -e .
	touch $@

fuse:
	@scripts/install-programs fusermount3 || echo "Going on without FUSE: everything but mounting works." >&2
