# From the repository's root:
#   docker build -f deploy/Dockerfile -t tokenport:0.1.0 .
#   docker build -f deploy/Dockerfile --target engines -t tokenport:0.1.0-engines .

FROM python:3.11-slim AS base
ENV VIRTUAL_ENV=/opt/tokenport
ENV PATH="$VIRTUAL_ENV/bin:$PATH"

FROM base AS build-gateway
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY gateway gateway
COPY adapters adapters
RUN python -m venv "$VIRTUAL_ENV"
RUN pip install --constraint constraints.txt '.[redis,triton]'

FROM build-gateway AS build-engines
RUN apt-get update && apt-get install -y --no-install-recommends build-essential
# Or llama.cpp would use instructions that only the building machine may have.
ENV CMAKE_ARGS=-DGGML_NATIVE=OFF
RUN pip install --constraint constraints.txt '.[transformers,llamacpp]'

FROM base AS runtime
RUN useradd --uid 65532 --no-create-home --home-dir /tmp tokenport && install -d -o tokenport /cache
ENV HF_HOME=/cache
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
ENTRYPOINT ["tokenport"]
CMD ["serve", "--config", "/etc/tokenport/config.yaml", "--host", "0.0.0.0"]

# With transformers and llama.cpp.
FROM runtime AS engines
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -r /var/lib/apt/lists
COPY --from=build-engines $VIRTUAL_ENV $VIRTUAL_ENV
USER 65532

# For remote engines only.
FROM runtime AS gateway
COPY --from=build-gateway $VIRTUAL_ENV $VIRTUAL_ENV
USER 65532
