# For hosts with NVIDIA GPUs. Not run: this image has never been built. See docs/install.md.
# PyTorch's wheels bring CUDA and the host lends its driver, so the base needs neither.
FROM python:3.11-slim-bookworm

# FlexAttention's kernels are compiled at run time, which takes a compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/callgrove
# torch has a layer to itself, so that a change of code does not fetch CUDA again.
COPY constraints.txt ./
RUN pip install --no-cache-dir -c constraints.txt torch

ARG EXTRAS=all
COPY pyproject.toml README.md ./
COPY src src
RUN pip install --no-cache-dir -c constraints.txt ".[${EXTRAS}]"

# So that it runs as any `--user`, who has no home or name here, and keeps its caches in the mount.
ENV HOME=/workspace USER=callgrove
WORKDIR /workspace
ENTRYPOINT ["callgrove"]
CMD ["doctor"]
