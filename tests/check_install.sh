#!/usr/bin/env bash
# Installs wholeop from a wheel and from git, each into a new environment outside the checkout, and
# runs the examples there. The git install takes the last commit, not the working tree.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r "$checkout/examples" "$scratch"
cd "$scratch"
export JAX_PLATFORMS=cpu CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

run_examples() {
  "$1/bin/wholeop" doctor
  "$1/bin/wholeop" run --dump "$1/programs" examples/gelu_grad.py | grep -F 'tensor([4.0020]'
  grep -qF 'stablehlo.composite "composite.gelu_backward"' "$1"/programs/*.mlir
  "$1/bin/python" examples/finetune.py --steps 4 --batch-size 1 --length 32 >"$1/output"
  grep -E '^adamw +[0-9]+ +kernel$' "$1/output"
  grep -F 'Step time' "$1/output"
  "$1/bin/python" examples/lora.py --steps 4 --batch-size 1 --length 32 >"$1/output"
  grep -F 'Trained on wholeop:0' "$1/output"
  grep -F 'The merged model writes' "$1/output"
  rm -rf "$1"
}

echo "== From a wheel"
"${PYTHON:-python3}" -m venv from-wheel
from-wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
from-wheel/bin/pip install --quiet "$(echo dist/wholeop-*.whl)[examples]"
run_examples from-wheel

echo "== From git"
"${PYTHON:-python3}" -m venv from-git
from-git/bin/pip install --quiet "git+file://$checkout"
# wholeop is installed by now, so this adds only what the extra needs.
from-git/bin/pip install --quiet "wholeop[examples]"
run_examples from-git

echo "Both installs work."
