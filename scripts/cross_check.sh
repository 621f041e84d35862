#!/usr/bin/env bash
# Lints the workspace for Windows and for macOS on Arm. Nothing is linked, so the C of dependencies is skipped,
# and neither system's compiler is needed. The standard library for Windows needs dlltool, from MinGW's binutils.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/rust_sources.sh >/dev/null
# The allowed lint misfires on MinGW, for values that are const already.
TARGET_CC=true TARGET_AR=true RUSTC_BOOTSTRAP=1 CARGO_INCREMENTAL=0 CARGO_TARGET_DIR=target/cross \
  cargo clippy --locked --workspace --all-targets --keep-going -Zbuild-std \
  --target x86_64-pc-windows-gnu --target aarch64-apple-darwin -- -D warnings -A clippy::missing_const_for_thread_local
