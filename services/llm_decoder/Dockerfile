# From the repository's root: docker build -f services/llm_decoder/Dockerfile -t chiasm-decoder:0.1.0-cpu .
FROM python:3.11-slim-bookworm

# The CPU kernels are compiled on first start for the processor at hand, and Triton needs a compiler too.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home chiasm && install -d -o chiasm -g chiasm /cache /models

# cpu, or a CUDA build such as cu130, which brings its own libraries and needs only the host's driver.
ARG TORCH=cpu
RUN pip install --no-cache-dir torch==2.13.0 --index-url https://download.pytorch.org/whl/$TORCH
RUN --mount=type=bind,target=/source pip install --no-cache-dir "/source[decoder]"

# Without this file in its home, Ray asks cloud metadata addresses where it runs, statistics on or off.
RUN echo '{}' > /home/chiasm/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0
# Ray would run the engine at a lower priority than its own housekeeping.
ENV RAY_worker_niceness=0

ENV CHIASM_HOST=0.0.0.0 HOME=/home/chiasm HF_HOME=/models XDG_CACHE_HOME=/cache
ENV TRITON_CACHE_DIR=/cache/triton CUDA_CACHE_PATH=/cache/cuda
# Where some clusters mount the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001
EXPOSE 8002
CMD ["chiasm", "decoder"]
