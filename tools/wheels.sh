#!/usr/bin/env bash
# Builds the manylinux wheels into dist/, and tries each where there is no compiler.
# Needs micromamba, and Python 3.11 and 3.12 on the path.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/build/wheels tools=$PWD/build/wheels/tools machine=$(uname -m)
target=$(sed 's/x86_64/64/' <<< "$machine")

# glibc 2.17's headers, and CUDA 12, whose code runs on drivers from 525 and beside either of JAX's
# plugins. 12.9 knows every architecture.
[ -d "$tools" ] || micromamba create --yes --quiet --prefix "$tools" --channel conda-forge \
  cuda-nvcc=12.9 "gxx_linux-$target=12" "sysroot_linux-$target=2.17" ccache patchelf
python -m pip install --quiet auditwheel build twine

rm -rf "$work"/{raw,sdist} dist
python -m build --sdist --outdir dist . > /dev/null
mkdir -p "$work/sdist"
tar -xf dist/*.tar.gz -C "$work/sdist" --strip-components 1

# The second serves every later Python too, and takes its kernels from the first's cache.
for python in python3.11 python3.12; do
  "$python" -m venv --clear "$work/venv"
  env -u JAXNORM_CUDA_ARCHS -u JAXNORM_CUDA PATH="$tools/bin:$PATH" \
    CXX="$tools/bin/$machine-conda-linux-gnu-g++" CUDAHOSTCXX="$tools/bin/$machine-conda-linux-gnu-g++" \
    CUDACXX="$tools/bin/nvcc" CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache \
    CCACHE_DIR="$work/cache" CCACHE_NOHASHDIR=1 \
    LDFLAGS='-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL' \
    "$work/venv/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$work/raw" "$work/sdist"
done
PATH=$PATH:$tools/bin auditwheel repair --plat "manylinux_2_17_$machine" --wheel-dir dist "$work"/raw/*.whl
twine check --strict dist/*

bash tools/wheel_check.sh python3.11 dist/*-cp311-*.whl
bash tools/wheel_check.sh python3.12 dist/*-abi3-*.whl
du -h dist/*
