BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

PACKAGES := schemas bus pipeline client workers ops dashboard gateway loadtest cli
# A strict editable install links each file, so it is repeated when files come or go.
FILES := $(shell find $(PACKAGES) -type f -not -path '*/__pycache__/*' | sort | cat - pyproject.toml constraints.txt scripts/get-nats-server | cksum | cut -d' ' -f1)
INSTALL := "$(BIN)/pip" install --quiet --constraint constraints.txt --config-settings editable_mode=strict --editable

.PHONY: demo test test-slow lint

demo: .venv/base-$(FILES)
	"$(BIN)/keepline" demo

# Three processes keep two cores busy, since a test often waits for its server. Files go in the order of their
# folders, so that a process starts a folder's stack only once.
test: .venv/dev-$(FILES)
	"$(BIN)/pytest" --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "not slow" $(ARGS)

test-slow: .venv/dev-$(FILES)
	"$(BIN)/pytest" --numprocesses 2 --dist loadfile -m slow $(ARGS)

lint: .venv/dev-$(FILES)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/lint-imports" --no-cache --no-logo
	"$(BIN)/mypy" $(PACKAGES:%=-p keepline.%)

.venv/pyvenv.cfg:
	scripts/make-environment

.venv/base-$(FILES): .venv/pyvenv.cfg
	$(INSTALL) .
	scripts/get-nats-server "$(BIN)"
	rm -f .venv/base-* .venv/dev-* && touch $@

.venv/dev-$(FILES): .venv/pyvenv.cfg
	$(INSTALL) '.[dev]'
	scripts/get-nats-server "$(BIN)"
	rm -f .venv/base-* .venv/dev-* && touch $@ .venv/base-$(FILES)
