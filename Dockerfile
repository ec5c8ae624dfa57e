# docker build --target cpu|opencl|cuda -t tripod:VERSION-TARGET .
# BASE is any Debian or Ubuntu image whose python3 is 3.11 or newer.
ARG BASE=debian:trixie-slim

FROM ${BASE} AS runtime
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -m 1777 /cache
# Every library's idea of a home, a cache or a temporary folder is the one writable place, and needs no passwd entry.
ENV PATH=/opt/tripod/bin:$PATH \
    HOME=/cache \
    USER=tripod \
    TMPDIR=/cache \
    XDG_CACHE_HOME=/cache \
    TRIPOD_CACHE_DIR=/cache/tripod \
    TRIPOD_HOST=0.0.0.0 \
    TRIPOD_LOG_FORMAT=json

FROM runtime AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/pip \
    && python3 -m venv --without-pip /opt/tripod
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_PYTHON=/opt/tripod/bin/python PATH=$PATH:/opt/pip/bin
WORKDIR /source
COPY pyproject.toml constraints.txt ./
# EXTRAS=tflite,keras adds those of pyproject.toml's extras; gRPC is always there. OPENVINO=1 is the same as EXTRAS=openvino.
ARG EXTRAS=""
ARG OPENVINO=0
RUN python3 -c "import sys, tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; extras = p['optional-dependencies']; \
wanted = ['grpc', *sys.argv[1].replace(',', ' ').split(), *['openvino'] * (sys.argv[2] == '1')]; known = sorted(extras.keys() - {'cuda'}); \
set(wanted) <= set(known) or sys.exit('EXTRAS takes ' + ', '.join(known) + '; for CUDA use --target cuda'); \
open('base.txt', 'w').write('\n'.join(sum((extras[name] for name in wanted), p['dependencies']))); \
open('cuda.txt', 'w').write('\n'.join(extras['torch'] + extras['cuda'][1:]))" "$EXTRAS" "$OPENVINO"

# The dependencies are layers of their own, which a change to Tripod's code leaves alone.
FROM build AS small-dependencies
RUN sed -i 's/^onnxruntime-gpu/onnxruntime/' base.txt constraints.txt \
    && pip install -c constraints.txt -r base.txt \
    && rm -rf /opt/tripod/lib/python*/site-packages/onnx/backend/test

# CUDA=12 takes older wheels, for drivers before 580 and cards before Turing.
FROM build AS cuda-dependencies
ARG CUDA=13
RUN if [ "$CUDA" = 12 ]; then \
        sed -i -E '/^(torch|torchvision|triton|onnxruntime-gpu|cuda-.*|nvidia-.*)==/d' constraints.txt \
        && sed -i '/^torchcodec/d' cuda.txt \
        && printf '%s\n' 'torch==2.7.1' 'torchvision==0.22.1' 'onnxruntime-gpu==1.26.*' >> constraints.txt; \
    fi \
    && pip install -c constraints.txt -r base.txt -r cuda.txt

FROM build AS package
COPY README.md ./
COPY app app
COPY backends backends
RUN pip install --no-deps . && mkdir /package && cp -a /opt/tripod/lib /opt/tripod/bin /package

# MODEL=<hub id> bakes that model in, for hosts with no network.
FROM small-dependencies AS model
COPY --from=package /package /opt/tripod
ARG MODEL=""
RUN mkdir /baked && if [ -n "$MODEL" ]; then \
        python -c "import shutil, sys; from tripod.models import hub, sources; \
shutil.copytree(hub.fetch(sys.argv[1]), '/baked/' + sources.default_name(sys.argv[1]))" "$MODEL" \
        && chmod -R a+rX /baked; \
    fi

FROM runtime AS server
ARG MODEL=""
ENV TRIPOD_MODEL=${MODEL:+/baked}
VOLUME /cache
WORKDIR /cache
# 8001 is the usual choice for TRIPOD_GRPC_PORT.
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["python", "-m", "tripod.healthcheck"]
ENTRYPOINT ["tripod"]
CMD ["serve"]

FROM server AS cuda
# Triton builds its launchers with these, for the compiled graph.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
RUN mkdir -p /etc/OpenCL/vendors && echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd
# GKE mounts the driver there, and registers it nowhere.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=cuda-dependencies /opt/tripod /opt/tripod
COPY --from=model /baked /baked
COPY --from=package /package /opt/tripod
USER 10001:10001

FROM server AS opencl
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
# Mesa's older driver, Clover, would offer an AMD card a second time, and cannot build OpenCL C 1.2.
RUN apt-get update \
    && apt-get install -y --no-install-recommends pocl-opencl-icd mesa-opencl-icd \
    && rm -rf /var/lib/apt/lists/* /etc/OpenCL/vendors/mesa.icd /usr/lib/*/gallium-pipe \
    && echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd
# Rusticl names radeonsi even where it is only a stub, as in Debian 12. The real one needs the kernel driver's library.
# RADEONSI=0 is for a base that has another driver for AMD's cards, or needs none.
ARG RADEONSI=1
RUN if [ "$RADEONSI" != 0 ] && ! ldd /usr/lib/*/libRusticlOpenCL.so.1 | grep 'libdrm_amdgpu.* => /'; then \
        echo "The Rusticl of this BASE has no radeonsi; use Debian 13 or newer, or pass --build-arg RADEONSI=0" >&2; exit 1; \
    fi
# Debian 13 has no Intel driver, so that one package and its compiler come from Debian 12.
RUN if [ "$(dpkg --print-architecture)" = amd64 ]; then \
        apt-get update \
        && apt-get indextargets --format "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] \$(REPO_URI) bookworm main" 'Codename: trixie' \
            | sort -u > /etc/apt/sources.list.d/intel.list \
        && apt-get update \
        && apt-get install -y --no-install-recommends intel-opencl-icd \
        && rm -rf /var/lib/apt/lists/* /etc/apt/sources.list.d/intel.list; \
    fi
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 RUSTICL_ENABLE=radeonsi
COPY --from=small-dependencies /opt/tripod /opt/tripod
COPY --from=model /baked /baked
COPY --from=package /package /opt/tripod
USER 10001:10001

FROM server AS cpu
# PoCL runs Tripod's own kernels on the processor. POCL=0 leaves it out, and models then stay on ONNX Runtime.
ARG POCL=1
RUN if [ "$POCL" != 0 ]; then \
        apt-get update \
        && apt-get install -y --no-install-recommends pocl-opencl-icd \
        && rm -rf /var/lib/apt/lists/*; \
    fi
COPY --from=small-dependencies /opt/tripod /opt/tripod
COPY --from=model /baked /baked
COPY --from=package /package /opt/tripod
USER 10001:10001
