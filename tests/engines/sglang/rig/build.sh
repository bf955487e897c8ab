#!/usr/bin/env bash
# Installs three unmodified SGLang releases for a CPU, and real Mooncake, into the folder given.
# One environment has what they share; each release is a folder for PYTHONPATH.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
rig=$(realpath -m "$1")
"${PYTHON:-python3}" -m venv --clear "$rig"
pip=("$rig/bin/pip" install --quiet --no-compile --disable-pip-version-check)
"${pip[@]}" torch==2.13.0
"${pip[@]}" --requirement "$here/requirements.txt"

# Without --no-deps, SGLang would bring several GB of GPU kernels.
"${pip[@]}" --no-deps triton==3.9.0 nixl==1.5.2 nixl-cu12==1.5.2
release() { "${pip[@]}" --no-deps --target "$rig/releases/$1" "sglang==$1" "${@:2}"; }
release 0.5.19 xgrammar==0.2.1
release 0.5.22 xgrammar==0.2.7 transformers==5.19.0 tokenizers==0.23.2
release 1.0.1 xgrammar==0.2.9 transformers==5.19.0 tokenizers==0.23.2 openai==2.8.0 meteorjson==3.13.0 blake3==1.0.12 \
    torchvision==0.28.0

# LMCache, and what it imports, for the one test that has it on PYTHONPATH.
"${pip[@]}" --no-deps --target "$rig/lmcache" lmcache==0.5.6 cachetools cryptography llvmlite==0.47.0 numba==0.65.0 nvtx \
    opentelemetry-api==1.46.2 opentelemetry-sdk==1.46.2 opentelemetry-semantic-conventions==0.67b2 py-cpuinfo \
    sortedcontainers

# Mooncake links libibverbs even for TCP. It is unpacked here, not installed.
mkdir -p "$rig/apt/lists/partial"
apt=(apt-get -qq -o "Dir::State::Lists=$rig/apt/lists" -o Dir::Cache::pkgcache= -o APT::Sandbox::User=root)
(cd "$rig/apt" && "${apt[@]}" update && "${apt[@]}" download libibverbs1 libnl-3-200 libnl-route-3-200)
for package in "$rig"/apt/*.deb; do dpkg -x "$package" "$rig/system"; done

"$rig/bin/python" "$here/../../real_model.py" "$rig/models/real"
"$rig/bin/python" "$here/models.py" "$rig/models"
