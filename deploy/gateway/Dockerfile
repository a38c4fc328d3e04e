# Every gateway role, and the rest of the sdcp command. Build it from the repository's root.
# Envoy embeds this Python, so the base needs a shared libpython, and glibc 2.31 or later.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
WORKDIR /src
COPY pyproject.toml constraints.txt LICENSE README.md ./
COPY gateway gateway
COPY models models
# The package holds a link to this folder.
COPY triton_repo triton_repo
RUN python -m venv /opt/sdcp
RUN /opt/sdcp/bin/pip install --no-cache-dir --constraint constraints.txt .
RUN /opt/sdcp/bin/python -c "import find_libpython as f; assert f.find_libpython(), 'no libpython'"

FROM ${BASE}
COPY --from=build /opt/sdcp /opt/sdcp
# Nothing is written outside /tmp, so any user and a read-only root will do.
ENV PATH=/opt/sdcp/bin:$PATH HOME=/tmp
WORKDIR /tmp
USER 1000:1000
ENTRYPOINT ["sdcp"]
CMD ["--help"]
