# Targets: cpu (the default), cuda and router. See docs/deployment.md.

# Any Debian image with Python 3.11 or later, its headers and venv.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/headrace/bin:$PATH PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp headrace


# Not part of base: a copy over this venv would keep the files of packages that were upgraded.
FROM base AS venv
RUN python -m venv /opt/headrace
COPY constraints.txt /pins/


FROM venv AS wheel
# Debian withdraws superseded versions, so a pinned one would soon stop installing.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ make \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY . .
# If the kernels fail to compile, pip makes a pure Python wheel. An image must not settle for that.
RUN pip wheel --verbose --no-cache-dir --no-deps --wheel-dir /wheels . \
    && ls /wheels/*linux*.whl


FROM venv AS cpu-packages
# The default index has torch's CUDA build, which runs on a CPU too but is several GB larger.
ARG TORCH_INDEX_URL
RUN pip install --no-cache-dir --constraint /pins/constraints.txt torch \
        ${TORCH_INDEX_URL:+--no-deps --index-url "$TORCH_INDEX_URL"}
COPY --from=wheel /wheels /wheels
RUN set -- /wheels/*.whl && pip install --no-cache-dir --constraint /pins/constraints.txt "$1[otel]"


FROM venv AS cuda-packages
# This build carries the CUDA libraries, so the image needs only the host's driver.
RUN pip install --no-cache-dir --constraint /pins/constraints.txt torch
COPY --from=wheel /wheels /wheels
RUN set -- /wheels/*.whl && pip install --no-cache-dir --constraint /pins/constraints.txt "$1[otel]"


FROM venv AS router
RUN pip install --no-cache-dir --constraint /pins/constraints.txt smg
USER 10001:10001
EXPOSE 30000
HEALTHCHECK CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 30000); c.request('GET', '/liveness'); assert c.getresponse().status == 200"]
ENTRYPOINT ["smg"]
CMD ["launch", "--help"]


FROM base AS server
RUN install --directory --owner headrace --group headrace /models /data
ENV HEADRACE_HOST=0.0.0.0 HEADRACE_PORT=8000 HF_HOME=/models XDG_DATA_HOME=/data
VOLUME /models /data
EXPOSE 8000
# The start period covers a first download. http.client, unlike urllib, ignores proxy variables.
HEALTHCHECK --interval=15s --timeout=5s --start-period=30m \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['HEADRACE_PORT'])); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["headrace"]
CMD ["serve"]


FROM server AS cuda
# Triton compiles a small C launcher when it first runs a kernel.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=cuda-packages /opt/headrace /opt/headrace
ENV HEADRACE_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility TRITON_CACHE_DIR=/models/triton
# GKE mounts the driver here, and does not add it to the linker's cache.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
USER 10001:10001


FROM server AS cpu
COPY --from=cpu-packages /opt/headrace /opt/headrace
USER 10001:10001
