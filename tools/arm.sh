#!/usr/bin/env bash
# Unpacks Debian's Python for aarch64 into a folder, with JAX and pytest, and writes FOLDER/python,
# which runs it under qemu. The system's own packages are left alone.
set -euo pipefail
folder=$(realpath -m "$1") root=$(realpath -m "$1")/root
mkdir -p "$root" "$folder"/apt/{lists,archives}/partial
touch "$folder/apt/status"

apt_get() {
  apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$folder/apt" \
    -o Dir::State::status="$folder/apt/status" -o Dir::Cache="$folder/apt" "$@"
}
apt_get update
apt_get install --download-only --no-install-recommends -y python3 libpython3-dev libstdc++6
for package in "$folder"/apt/archives/*.deb; do dpkg --extract "$package" "$root"; done

version=$(readlink "$root/usr/bin/python3")
python -m pip install --quiet --target "$folder/site" --only-binary :all: \
  --python-version "${version#python}" \
  --platform=manylinux{2014,_2_27,_2_28}_aarch64 jax tqdm pytest

cat > "$folder/python" <<END
#!/bin/sh
# Emulating the newest processor's pointer authentication and wide vectors takes far longer.
PYTHONHOME='$root/usr' PYTHONPATH='$folder/site' \\
  exec qemu-aarch64 -cpu neoverse-n1 -L '$root' '$root/usr/bin/python3' "\$@"
END
chmod +x "$folder/python"
