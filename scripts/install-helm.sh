#!/bin/sh
# The chart's tests render it with Helm. They look on PATH, and then in the virtual environment's helm/bin.
set -eu
prefix="$(cd "$1" && pwd)/helm"
if command -v helm >/dev/null || [ -x "$prefix/bin/helm" ]; then exit 0; fi
echo "Installing Helm for the tests."
if command -v micromamba >/dev/null; then
  micromamba create -q -y -p "$prefix" -c conda-forge kubernetes-helm >/dev/null
elif command -v brew >/dev/null; then
  brew install helm
else
  archive="helm-v4.2.0-$(uname | tr '[:upper:]' '[:lower:]')-$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/').tar.gz"
  mkdir -p "$prefix/bin"
  curl -fsSL "https://get.helm.sh/$archive" | tar -xz -C "$prefix/bin" --strip-components=1 ||
    { echo "Install Helm so that \`helm\` is on PATH, then run this again." >&2; exit 1; }
fi
