#!/usr/bin/env bash
# Installs three unmodified vLLM releases for a CPU, with real NIXL and Ray, into the folder given.
# One environment has what they share; each release is a folder for PYTHONPATH.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
rig=$(realpath -m "$1")
"${PYTHON:-python3}" -m venv --clear "$rig"
pip=("$rig/bin/pip" install --quiet --no-compile --disable-pip-version-check)
"${pip[@]}" torch==2.13.0

# Without --no-deps, vLLM would bring several GB of GPU kernels.
for release in 0.29.0 0.35.0 0.36.0; do "${pip[@]}" --no-deps --target "$rig/releases/$release" "vllm==$release"; done
"${pip[@]}" --no-deps --target "$rig/releases/0.36.0" meteorjson==3.13.0
# It lists what every platform needs first, up to numba.
sed -n 's/^Requires-Dist: //p' "$rig"/releases/0.35.0/vllm-*.dist-info/METADATA | sed '/^numba/q' > "$rig/requirements.txt"
"${pip[@]}" --no-warn-conflicts --requirement "$rig/requirements.txt" torch==2.13.0 triton==3.9.0 transformers==5.25.1 ray
"${pip[@]}" --no-deps nixl==1.5.2 nixl-cu12==1.5.2
# Only Qwen3.5's tests put it on the path. They need none of its operators, which load only beside torch for CUDA.
"${pip[@]}" --no-deps --target "$rig/torchvision" torchvision==0.28.0
: > "$rig/torchvision/torchvision/_meta_registrations.py"
"${pip[@]}" --no-deps --target "$rig/soundfile" soundfile==0.14.0  # a server decodes the sounds that it is sent
lmcache() {
    "${pip[@]}" --no-deps --target "$rig/$1" "lmcache==$2" aiofile caio aiofiles nvtx redis sortedcontainers \
        opentelemetry-exporter-prometheus
}
lmcache lmcache 0.5.6  # for vLLM 0.29.0
lmcache lmcache-0.5.7 0.5.7.post1

"$rig/bin/python" "$here/../../real_model.py" "$rig/models/real"
"$rig/bin/python" "$here/models.py" "$rig/models"
"$rig/bin/python" "$here/attention_models.py" "$rig/models"
