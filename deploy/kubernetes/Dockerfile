# The collector's image. From the repository's root: docker build -f deploy/kubernetes/Dockerfile -t kvforensics .
FROM python:3.12-slim
COPY pyproject.toml README.md /source/
COPY kvforensics /source/kvforensics
COPY captures /source/captures
COPY notebooks /source/notebooks
RUN pip install --no-cache-dir /source && rm -r /source
USER 1000
