#!/usr/bin/env bash
# Prints where the standard library's source is, which -Zbuild-std needs. Without rustup's, it takes conda-forge's.
set -euo pipefail
cd "$(dirname "$0")/.."
sources=$(rustc --print sysroot)/lib/rustlib/src
if [ ! -d "$sources" ]; then
  micromamba create --quiet --yes --no-deps -p "$PWD/target/rust-src" -c conda-forge "rust-src=$(rustc -V | cut -d' ' -f2)" >&2
  cp --recursive --dereference target/rust-src/lib/rustlib/src "$sources"
fi
echo "$sources"
