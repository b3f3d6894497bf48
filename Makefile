PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := 2.13.0

# For `make images`. CUDA names a build of torch, such as cu130.
ENGINE ?= docker
TAG ?= $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
IMAGE_PREFIX = $(if $(REGISTRY),$(REGISTRY:/=)/)chiasm
GATEWAY_IMAGE = $(IMAGE_PREFIX)-gateway:$(TAG)
ENCODER_IMAGE = $(IMAGE_PREFIX)-encoder:$(TAG)-$(if $(CUDA),cuda,cpu)
DECODER_IMAGE = $(IMAGE_PREFIX)-decoder:$(TAG)-$(if $(CUDA),cuda,cpu)
# podman and buildah drop an image's health check unless they write Docker's format.
BUILD = BUILDAH_FORMAT=docker BUILDAH_LAYERS=true $(ENGINE) build $(BUILD_FLAGS)

.PHONY: serve test lint bench images push regenerate

serve: $(VENV)/.all  ## make serve ARGS="MODEL --port 8080"
	@exec $(BIN)/chiasm serve $(ARGS)

test: $(VENV)/.dev
	@scripts/install-redis.sh
	@scripts/install-chromium.sh
	@scripts/install-rclone.sh $(VENV)
	@scripts/install-helm.sh $(VENV)
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.against_transformers $(ARGS)

images:  ## make images REGISTRY=ghcr.io/acme [CUDA=cu130] [ENGINE=podman] [TAG=...]
	$(BUILD) -f gateway/Dockerfile -t $(GATEWAY_IMAGE) .
	$(BUILD) -f services/vision_encoder/Dockerfile --build-arg TORCH=$(or $(CUDA),cpu) -t $(ENCODER_IMAGE) .
	$(BUILD) -f services/llm_decoder/Dockerfile --build-arg TORCH=$(or $(CUDA),cpu) -t $(DECODER_IMAGE) .

push: $(if $(REGISTRY),images)  ## takes the same variables
	$(if $(REGISTRY),,$(error Name a registry: make push REGISTRY=ghcr.io/acme))
	for image in $(GATEWAY_IMAGE) $(ENCODER_IMAGE) $(DECODER_IMAGE); do $(ENGINE) push $$image || exit; done

regenerate: $(VENV)/.dev  ## the images' pins and the chart's schema, after a change of dependencies or settings
	$(BIN)/python docker/pin.py
	$(BIN)/python k8s/schema.py

# On Linux the default build of torch brings gigabytes of CUDA, so a machine with no GPU takes
# the CPU build: from pip's configured sources if they have it, or else from PyTorch's own.
$(VENV)/.torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Chiasm needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	@echo "Installing torch $(TORCH)."
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		$(BIN)/pip install -q torch==$(TORCH)+cpu 2>/dev/null || \
		$(BIN)/pip install -q torch==$(TORCH)+cpu --index-url https://download.pytorch.org/whl/cpu; \
	else $(BIN)/pip install -q torch==$(TORCH); fi
	@touch $@

$(VENV)/.all $(VENV)/.dev: $(VENV)/.%: $(VENV)/.torch pyproject.toml
	$(BIN)/pip install -q -e '.[$*]'
	@touch $@
