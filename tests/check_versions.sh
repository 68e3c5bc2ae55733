#!/usr/bin/env bash
# Builds a wheel against the given torch and jax, as a user with --no-build-isolation does, installs
# it, checks its requirements and its types, and runs the tests on it.
#
# Usage: tests/check_versions.sh PYTHON TORCH JAX [pytest arguments]
# The environment and the build are kept in $FOLDER, by default under build/versions/.
set -euo pipefail
if (($# < 3)); then
  echo "usage: $0 PYTHON TORCH JAX [pytest arguments], as in: $0 python3.13 2.16.0 0.12.2" >&2
  exit 2
fi
python=$1 torch=$2 jax=$3
shift 3
cd "$(dirname "$0")/.."
tag=$("$python" -c "import sys; print(sys.implementation.cache_tag)")
folder=$(realpath -m "${FOLDER:-build/versions/$tag-torch-$torch-jax-$jax}")
export PATH=$folder/venv/bin:$PATH JAX_PLATFORMS=cpu
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

echo "== Installing torch $torch and jax $jax"
[[ -e $folder/venv ]] || "$python" -m venv "$folder/venv"
grep -vE '^(torch|jax|jaxlib|clang-format|clang-tidy|ruff)==' requirements.txt >"$folder/pinned.txt"
pip install --quiet -r "$folder/pinned.txt" "torch==$torch" "jax==$jax" "jaxlib==$jax"

sed "s/^jax-cuda13-pjrt==.*/jax-cuda13-pjrt==$jax/" tests/gpu/requirements.txt >"$folder/cuda.txt"
pip install --quiet --upgrade --no-deps --target "$folder/venv/cuda" -r "$folder/cuda.txt"

echo "== Building and installing the wheel"
rm -rf "$folder/dist"
pip wheel --quiet --no-build-isolation --no-deps --wheel-dir "$folder/dist" . \
  --config-settings=build-dir="$folder/objects"
pip uninstall --quiet --yes wholeop
before=$(pip freeze)
pip install --quiet "$folder"/dist/wholeop-*.whl
# pip has replaced nothing of the user's.
diff <(echo "$before") <(pip freeze --exclude wholeop)

echo "== Checking a user's script against the installed types"
cp tests/typed_script.py "$folder"
(cd "$folder" && mypy --strict --config-file= typed_script.py)

echo "== Testing"
python -m pytest --numprocesses=auto --maxprocesses=8 "$@"
