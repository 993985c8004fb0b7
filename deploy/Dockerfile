# Build from the top of a clone:  docker build -f deploy/Dockerfile -t saguaro .
# docs/serving.md says how to run it, and how far it has been checked.
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN python -m venv /opt/saguaro
COPY pyproject.toml CMakeLists.txt README.md LICENSE /source/
COPY csrc /source/csrc
COPY src /source/src
RUN /opt/saguaro/bin/pip install --no-cache-dir "/source[server,embeddings,vision]"

FROM python:3.12-slim
# On a GPU, Triton compiles the launchers of its kernels with a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN useradd --system --uid 10001 --create-home --home-dir /var/lib/saguaro saguaro
COPY --from=build /opt/saguaro /opt/saguaro
ENV PATH=/opt/saguaro/bin:$PATH
USER saguaro
WORKDIR /var/lib/saguaro
# The downloads and the converted weights lie here.
VOLUME /var/lib/saguaro
EXPOSE 8000
# A container's loopback cannot be reached from outside it. Which hosts get in is up to the port's mapping.
ENTRYPOINT ["saguaro", "serve", "--host", "0.0.0.0"]
