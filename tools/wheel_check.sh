#!/usr/bin/env bash
# wheel_check.sh PYTHON WHEEL: installs it outside the checkout, with no compiler on the path, and
# runs the self-check and the demo.
set -euo pipefail
wheel=$(realpath "$2") work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$(dirname "$0")/../examples/digits.py" "$work"
"$1" -m venv "$work/venv"
cd "$work"
alone() { PATH=$work/venv/bin python "$@"; }
alone -m pip install --quiet --only-binary :all: "${wheel}[flax]" optax scikit-learn tqdm
alone -m jaxnorm | tee report.txt
grep -Eq 'cuda kernels: (loaded|ok)' report.txt
alone digits.py
