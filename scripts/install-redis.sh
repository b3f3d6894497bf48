#!/bin/sh
# The tests start Redis servers of their own, so they need the program.
set -eu
command -v redis-server >/dev/null && exit 0
echo "Installing redis-server for the tests."
[ "$(id -u)" = 0 ] && sudo= || sudo=sudo
if command -v brew >/dev/null; then
  brew install redis
elif command -v apt-get >/dev/null; then
  $sudo apt-get update -qq
  $sudo apt-get install -y -qq redis-server
else
  echo "Install redis-server with your system's package manager, then run this again." >&2
  exit 1
fi
