# One image for GPU and CPU nodes. CUDA comes in torch's wheels, and the driver from the host.
# BASE is any Debian or Ubuntu whose python3 package is 3.11 to 3.13.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS system
# Without the InfiniBand and RoCE libraries NCCL silently uses TCP. torch.compile needs the compiler
# and the headers.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates libgomp1 python3 libibverbs1 ibverbs-providers g++ python3-dev \
    && rm -rf /var/lib/apt/lists/*
# GKE mounts the NVIDIA driver in /usr/local/nvidia, and tells the container nothing.
ENV PATH=/opt/clickmill/bin:/usr/local/nvidia/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64


FROM system AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3-venv
ARG UV_VERSION=0.13.15
# Behind a mirror, pass both of these as build arguments.
ARG PIP_INDEX_URL
ARG UV_DEFAULT_INDEX
ENV UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_PYTHON=/opt/clickmill/bin/python \
    SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt PIP_CERT=/etc/ssl/certs/ca-certificates.crt
RUN /usr/bin/python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install --no-cache-dir "uv==${UV_VERSION}" \
    && /usr/bin/python3 -m venv --without-pip /opt/clickmill
WORKDIR /src

# As constraints, the lock file pins every version but leaves out the development tools.
# The override is for Arm, as in the Makefile.
COPY pyproject.toml requirements.lock ./
RUN grep -o 'fbgemm-gpu==[^"]*' pyproject.toml > overrides.txt \
    && /opt/uv/bin/uv pip install -r pyproject.toml --extra s3 --extra kubernetes --extra server \
        --extra onnx --extra mlperf --extra delta \
        --constraints requirements.lock --overrides overrides.txt

COPY README.md ./
COPY clickmill clickmill
COPY clickmill_cli clickmill_cli
COPY components components
COPY flows flows
COPY tasks tasks
# The second command compiles FBGEMM's stand-in for the driver, which a job could not write here.
RUN /opt/uv/bin/uv pip install --no-deps . \
    && python -P -c "from clickmill import fbgemm; fbgemm.prepare()"


FROM system
COPY --from=build /opt/clickmill /opt/clickmill
COPY infra/image/check.py /opt/clickmill/check.py
RUN useradd --uid 10001 --user-group --create-home clickmill
# torch wants a user name, also in a container that runs under its caller's uid.
ENV HOME=/home/clickmill USER=clickmill \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    DO_NOT_TRACK=1 PREFECT_SERVER_ANALYTICS_ENABLED=false MLFLOW_DISABLE_TELEMETRY=true
USER 10001:10001
WORKDIR /home/clickmill
# What the compiler leaves in /tmp would lock other uids out of compiling.
RUN python /opt/clickmill/check.py && find /tmp -mindepth 1 -user clickmill -delete

# No ENTRYPOINT, because TorchX gives the whole command.
CMD ["clickmill", "--help"]
