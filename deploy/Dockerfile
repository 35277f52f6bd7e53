# From the repository's root: docker build -f deploy/Dockerfile -t tensorsnoop .
FROM python:3.12-slim
COPY pyproject.toml README.md /src/
COPY probes /src/probes
COPY symbolizer /src/symbolizer
COPY tensorsnoop /src/tensorsnoop
COPY tracer /src/tracer
RUN pip install --no-cache-dir /src
ENTRYPOINT ["tensorsnoop"]
