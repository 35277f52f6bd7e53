# From the repository's root: docker build -f deploy/Dockerfile -t tensorsnoop .
FROM debian:12-slim
RUN apt-get update && apt-get install -y --no-install-recommends python3-bpfcc python3-venv && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md /src/
COPY probes /src/probes
COPY symbolizer /src/symbolizer
COPY tensorsnoop /src/tensorsnoop
COPY tracer /src/tracer
RUN python3 -m venv /opt/tensorsnoop && /opt/tensorsnoop/bin/pip install --no-cache-dir /src
ENTRYPOINT ["/opt/tensorsnoop/bin/tensorsnoop"]
