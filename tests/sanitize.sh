#!/usr/bin/env bash
# Runs the tests on a build with AddressSanitizer and UndefinedBehaviorSanitizer. Arguments go to
# pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD/build/sanitize
packages() { "$1/bin/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))"; }

# An environment of its own, which sees the pinned packages but not the editable build.
.venv/bin/python -m venv --without-pip "$root/venv"
site=$(packages "$root/venv")
ln -sfn "$PWD/.venv/cuda" "$root/venv/cuda"
packages .venv > "$site/pinned.pth"
CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)} \
  "$root/venv/bin/python" -m pip install --quiet --no-build-isolation --no-deps --ignore-installed . \
  --config-settings=build-dir="$root/objects" --config-settings=install.strip=false \
  --config-settings=cmake.define.WHOLEOP_SANITIZE=ON

# Python is not built with the sanitizer, so its runtime is loaded first, and the C++ runtime with
# it so that it can intercept exceptions. Python and XLA keep memory until exit, which is no leak,
# and some tests ask for more memory than there is. One makes MLIR overflow a child's stack, so a
# crash is left to its test to judge.
rm -f "$root"/report.*
status=0
LD_PRELOAD="$("${CXX:-c++}" -print-file-name=libasan.so) $("${CXX:-c++}" -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1:handle_segv=0:malloc_context_size=2:log_path=$root/report" \
  UBSAN_OPTIONS="print_stacktrace=1:log_path=$root/report" \
  "$root/venv/bin/python" -m pytest --numprocesses=auto --maxprocesses=8 -m "not hub" "$@" || status=$?

# A report from a child process counts even if its test passed.
if grep --no-messages -E "ERROR: |runtime error: " "$root"/report.*; then
  echo "The whole reports are in $root/report.*" >&2
  exit 1
fi
exit $status
