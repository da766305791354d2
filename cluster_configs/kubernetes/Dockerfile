# One image for the driver, the scheduler and the workers: all three import dfcm.
# Build it from the root of the clone:
#   docker build -f cluster_configs/kubernetes/Dockerfile -t registry.example.com/dfcm:latest .
FROM python:3.14-slim

COPY pyproject.toml README.md /src/
COPY dfcm /src/dfcm
RUN pip install --no-cache-dir "/src[s3]" \
    && rm -r /src \
    && useradd --create-home --uid 1000 dfcm

USER 1000
WORKDIR /home/dfcm
CMD ["dfcm", "--help"]
