# `make images` builds this from the repository's root.
FROM docker.io/library/python:3.11-slim-bookworm AS package
RUN pip install --no-cache-dir hatchling==1.33.0
COPY . /source
RUN pip install --no-cache-dir --no-deps --no-build-isolation --target /opt/chiasm /source

# The encoder's and the decoder's Dockerfiles are the same up to the end of torch, so the images share those layers.
FROM docker.io/library/python:3.11-slim-bookworm
COPY docker/install-compiler.sh docker/install-packages.sh docker/requirements/torch.txt /build/
RUN /build/install-compiler.sh \
    && useradd --uid 10001 --create-home chiasm && install -d -o chiasm -g chiasm /cache /models

# cpu, or a CUDA build such as cu130, which brings its own libraries and needs only the host's driver.
ARG TORCH=cpu
RUN grep -v '^torch==' /build/torch.txt | pip install --no-cache-dir --no-compile --no-deps --requirement /dev/stdin \
    && /build/install-packages.sh /build/torch.txt --index-url https://download.pytorch.org/whl/$TORCH

COPY docker/requirements/decoder.txt /build/
RUN /build/install-packages.sh /build/decoder.txt --no-deps

# Without this file in its home, Ray asks cloud metadata addresses where it runs, statistics on or off.
RUN echo '{}' > /home/chiasm/ray_bootstrap_config.yaml
# By default Ray would run the engine at a lower priority than its own housekeeping.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
# LD_LIBRARY_PATH is where some clusters mount the GPU's driver.
ENV CHIASM_HOST=0.0.0.0 HOME=/home/chiasm HF_HOME=/models XDG_CACHE_HOME=/cache \
    TRITON_CACHE_DIR=/cache/triton CUDA_CACHE_PATH=/cache/cuda LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONPATH=/opt/chiasm PATH=/opt/chiasm/bin:$PATH
COPY docker/healthcheck /usr/local/bin/
COPY --from=package /opt/chiasm /opt/chiasm
USER 10001
EXPOSE 8002
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD ["healthcheck", "8002"]
CMD ["chiasm", "decoder"]
