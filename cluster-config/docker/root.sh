#!/bin/sh
# Lays out an image's files: FOLDER/root has the binary and the libraries that it loads, and
# FOLDER/volume is the empty folder for its data.
set -eu
[ $# = 2 ] || { echo "usage: $0 BINARY FOLDER" >&2; exit 2; }
binary=$1 root=$2/root
[ -x "$binary" ] || { echo "$binary is no program; build it first" >&2; exit 2; }
[ "$(uname -s)" = Linux ] || { echo "only Linux builds a binary for an image; use Dockerfile" >&2; exit 2; }

umask 022
mkdir -p "$2/volume" "$root/etc"
install -D "$binary" "$root/usr/bin/greenroom"
if command -v strip >/dev/null; then strip "$root/usr/bin/greenroom"; fi

# For a static binary ldd lists nothing, or fails.
needed=$(ldd "$binary" 2>/dev/null || true)
case $needed in *"not found"*) echo "a library is missing: $needed" >&2; exit 1 ;; esac
for library in $(echo "$needed" | grep -o '/[^ ]*'); do
  install -D "$library" "$root$library"
  # Before 2.34, glibc loads its resolver at run time, which ldd does not see.
  case $library in */libc.so.6)
    for part in libnss_dns.so.2 libnss_files.so.2 libresolv.so.2; do
      part=${library%/*}/$part
      if [ -e "$part" ]; then install -D "$part" "$root$part"; fi
    done ;;
  esac
done

echo 'hosts: files dns' >"$root/etc/nsswitch.conf"
echo 'greenroom:x:65532:65532::/var/lib/greenroom:/sbin/nologin' >"$root/etc/passwd"
echo 'greenroom:x:65532:' >"$root/etc/group"
