#!/bin/sh
# The playground's tests drive a browser that they find on PATH.
set -eu
for name in chromium chromium-browser google-chrome; do
  command -v "$name" >/dev/null && exit 0
done
echo "Installing Chromium for the tests."
[ "$(id -u)" = 0 ] && sudo= || sudo=sudo
if command -v apt-get >/dev/null; then
  $sudo apt-get update -qq
  $sudo apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core
else
  echo "Install Chromium so that \`chromium\` is on PATH, then run this again." >&2
  exit 1
fi
