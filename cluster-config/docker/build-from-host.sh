#!/bin/sh
# Builds the image from a binary that was built on this Linux machine. It pulls nothing.
#
#   cluster-config/docker/build-from-host.sh target/release/greenroom --tag greenroom
set -eu
[ $# -ge 1 ] || { echo "usage: $0 BINARY [OPTIONS OF docker build]" >&2; exit 2; }
here=$(dirname "$0") binary=$1
shift
context=$(mktemp -d)
trap 'rm -rf "$context"' EXIT
trap 'exit 1' HUP INT TERM

"$here/root.sh" "$binary" "$context"
cp "$here/Dockerfile.host" "$context/Dockerfile"
docker build --force-rm "$@" "$context"
