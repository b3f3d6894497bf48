# `make images` builds this from the repository's root.
FROM docker.io/library/python:3.11-slim-bookworm AS package
RUN pip install --no-cache-dir hatchling==1.33.0
COPY . /source
RUN pip install --no-cache-dir --no-deps --no-build-isolation --target /opt/chiasm /source

FROM docker.io/library/python:3.11-slim-bookworm
# The fonts are for PDFs that name a font and do not embed it.
RUN apt-get update \
    && apt-get install -y --no-install-recommends fonts-dejavu-core fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home chiasm && install -d -o chiasm -g chiasm /cache /models /files

COPY docker/install-packages.sh docker/requirements/gateway.txt /build/
RUN apt-get update && apt-get install -y --no-install-recommends binutils \
    && /build/install-packages.sh /build/gateway.txt --no-deps \
    && apt-get purge -y --auto-remove binutils && rm -rf /var/lib/apt/lists/*

# Videos and uploads wait in temporary files, and /tmp may be memory.
ENV CHIASM_HOST=0.0.0.0 HOME=/home/chiasm HF_HOME=/models XDG_CACHE_HOME=/cache TMPDIR=/cache \
    PYTHONPATH=/opt/chiasm PATH=/opt/chiasm/bin:$PATH
COPY docker/healthcheck /usr/local/bin/
COPY --from=package /opt/chiasm /opt/chiasm
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD ["healthcheck", "8000"]
CMD ["chiasm", "gateway"]
