#!/usr/bin/env bash
# Installs the committed tree as a stranger would, outside the checkout, and tries each result.
# Needs python3.11, python3.12 and python3.13 on the path.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$root" clone
python -m build --sdist --outdir sdist clone > /dev/null
awk '/^```python/ { inside = 1; next } inside && /^```/ { exit } inside' clone/README.md > example.py
without_nvcc=$(tr : '\n' <<< "$PATH" | while read -r dir; do [ -x "$dir/nvcc" ] || printf %s: "$dir"; done)

# try PYTHON SOURCE EXPECTED [VARIABLE=VALUE ...]
try() {
  local python=$1 source=$2 expected=$3 bin=$work/venv/bin
  shift 3
  echo "== $python, from $source"
  rm -rf venv wheel
  "$python" -m venv venv
  if [ "$source" = sdist ]; then
    env "$@" "$bin/python" -m pip wheel --quiet --no-deps --no-cache-dir -w wheel sdist/*.tar.gz
    "$bin/python" -m pip install --quiet "$(echo wheel/*.whl)[flax]"
  else
    env "$@" "$bin/python" -m pip install --quiet "git+file://$work/clone" flax
  fi
  "$bin/python" -m jaxnorm | tee report.txt
  grep -Eq "cuda kernels: ($expected)" report.txt
  "$bin/python" example.py
}

try python3.11 sdist 'loaded|ok' JAXNORM_CUDA=1
try python3.12 git 'loaded|ok' -u CUDA_HOME -u CUDA_PATH PATH="${without_nvcc%:}"
try python3.13 sdist 'not loaded|FAILED' JAXNORM_CUDA=0
echo "All three installations work."
