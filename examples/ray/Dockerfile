# An image for ray.sbatch. By default it can run the verl examples; README.rst has other builds.
ARG BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
FROM ${BASE}

# The verbs libraries let NCCL use InfiniBand and RoCE; `rdma` and `ps` serve raytop's probe.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates ibverbs-providers iproute2 libibverbs1 librdmacm1 procps \
        python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# A base image's own Python packages stay in sight. Any user id can read this folder.
RUN python3 -m venv --system-site-packages /opt/ray
ENV PATH=/opt/ray/bin:$PATH

ARG RAY_VERSION=2.61.0
ARG PACKAGES="verl[vllm]==0.9.1"
# These compile against the torch that PACKAGES brought.
ARG COMPILED="flash-attn==2.8.3"
RUN pip install --no-cache-dir "ray[default]==${RAY_VERSION}" ninja setuptools wheel ${PACKAGES} \
    && if [ -n "${COMPILED}" ]; then \
        pip install --no-cache-dir --no-build-isolation ${COMPILED}; \
    fi
