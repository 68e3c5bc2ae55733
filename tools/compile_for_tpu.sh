#!/usr/bin/env bash
# Compiles a StableHLO module for a TPU, with no TPU at hand. Nothing is run.
#
# libtpu looks for a cloud metadata service, and JAX loads it wherever it is installed. So it gets a
# virtual environment of its own, and is loaded only in an empty network namespace.
set -euo pipefail

fail() {
  echo "compile_for_tpu: $*" >&2
  exit 2
}

checkout=$(cd "$(dirname "$0")/.." && pwd)
venv=$checkout/build/tpu-venv
if [[ ${1:-} == --venv && $# -ge 2 ]]; then
  venv=$(realpath -m -- "$2")
  shift 2
fi
[[ ($# == 1 || $# == 2) && $1 != -* ]] ||
  fail "usage: $0 [--venv DIR] MODULE.mlir|MODULE.mlirbc [TOPOLOGY]"
[[ -f $1 ]] || fail "$1 is not a file"

isolate=(unshare -n)
# Without root, a network namespace needs a user namespace around it.
((EUID == 0)) || isolate+=(--map-root-user)
"${isolate[@]}" true || fail "'${isolate[*]}' failed, and libtpu is only loaded with no network"

version=$(sed -n 's/^jax==//p' "$checkout/requirements.txt")
[[ -n $version ]] || fail "requirements.txt pins no release of jax"
# Marks the folder as ours, and holds the version of jax once that is installed.
stamp=$venv/compile-for-tpu
if [[ ! -f $stamp ]]; then
  [[ ! -e $venv || -z $(ls -A "$venv") ]] ||
    fail "$venv holds something else; give --venv a new or empty folder"
  mkdir -p "$venv"
  touch "$stamp"
fi
if [[ $(<"$stamp") != "$version" ]]; then
  echo "Installing jax $version and libtpu into $venv" >&2
  "${PYTHON:-python3}" -m venv "$venv"
  "$venv/bin/python" -I -m pip install --quiet --only-binary :all: "jax[tpu]==$version"
  echo "$version" >"$stamp"
fi

mkdir -p "$venv/logs"
exec "${isolate[@]}" env -u TPU_LIBRARY_PATH TPU_SKIP_MDS_QUERY=1 TPU_LOG_DIR="$venv/logs" \
  JAX_PLATFORMS=cpu "$venv/bin/python" -I "$checkout/tools/compile_for_tpu.py" "$@"
