#!/usr/bin/env bash
# Gets the GPU vendors' compilers into a folder, on Debian 12. With --drivers, also two more OpenCL drivers.
# Whatever would register a driver with the system is unpacked and not installed, so other programs see no change.
set -euo pipefail
mkdir -p "$1"
folder=$(realpath "$1")
export DEBIAN_FRONTEND=noninteractive

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo -E "$@"; fi; }
install() { as_root apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "$@" > /dev/null; }
unpack() { (cd "$folder" && apt-get download -qq "$@" 2> /dev/null && for each in *.deb; do dpkg -x "$each" . && rm "$each"; done); }
from_conda() {
    conda=$(command -v micromamba || command -v mamba || command -v conda) \
        || { echo "Install micromamba, which fetches $*" >&2; return 1; }
    "$conda" create -q -y -p "$folder/$1" -c conda-forge --override-channels "${@:2}" > /dev/null
}

if [ ! -e "$folder/.compilers" ]; then
    install clang-19 libigc1 libigdfcl1 libigdgmm12
    unpack libclc-19 intel-opencl-icd
    from_conda conda --no-deps rocm-device-libs=6.4.3 cuda-nvcc-tools=13 cuda-nvdisasm=13
    touch "$folder/.compilers"
fi
if [ "${2:-}" = --drivers ] && [ ! -e "$folder/.drivers" ]; then
    install libclc-15 libclang-cpp15 libclang-common-15-dev libllvmspirvlib15 libdrm-amdgpu1 libdrm-nouveau2 libdrm-radeon1 \
        libelf1 libexpat1 libsensors5
    unpack mesa-opencl-icd
    from_conda intel-cpu intel-opencl-rt
    touch "$folder/.drivers"
fi
