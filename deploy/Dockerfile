# compose.yaml and push-image build this, with the repository's root as the context.
FROM python:3.11 AS build
COPY . /source
RUN python -m venv /opt/keepline \
    && /opt/keepline/bin/pip install --no-cache-dir --constraint /source/constraints.txt '/source[otel]'

FROM python:3.11-slim
COPY --from=build /opt/keepline /opt/keepline
# A new volume takes its owner and mode from this folder.
RUN useradd --uid 10001 --no-create-home keepline && install -d -o 10001 -g 10001 -m 0700 /data
ENV PATH=/opt/keepline/bin:$PATH
# The root file system is read-only, and `restore` and `reshard` keep their work in the working folder.
WORKDIR /data
USER 10001:10001
ENTRYPOINT ["keepline"]
CMD ["--help"]
