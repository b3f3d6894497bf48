#!/bin/sh
# The CPU kernels are compiled at the first start, for the processor at hand, and Triton needs a compiler too.
set -eu
apt-get update
apt-get install -y --no-install-recommends gcc libc6-dev
rm -rf /var/lib/apt/lists/*

# Link-time optimisation, sanitizers, profilers, other linkers and static libraries, none of which the kernels use.
rm -f /usr/lib/gcc/*/*/lto1 /usr/bin/*lto-dump* /usr/lib/gcc/*/*/lib*san* /usr/lib/*/lib[altu]san.so* \
  /usr/lib/*/libubsan.so* /usr/lib/*/libhwasan.so* /usr/bin/*gold /usr/bin/*dwp /usr/bin/*gp-* /usr/bin/*gprofng \
  /usr/bin/*gcov* /usr/lib/*/libc.a /usr/lib/*/libm-*.a /usr/lib/*/libmvec.a
rm -rf /usr/lib/*/gprofng
