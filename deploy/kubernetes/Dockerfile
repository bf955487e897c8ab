# The collector's image. From the repository's root: docker build -f deploy/kubernetes/Dockerfile -t kvforensics .
FROM python:3.12-slim
COPY pyproject.toml README.md /source/
COPY kvforensics /source/kvforensics
COPY captures /source/captures
COPY notebooks /source/notebooks
RUN pip install --no-cache-dir /source && rm -r /source
COPY deploy/kubernetes/drain.sh /usr/local/bin/
# Numba caches compiled loops under HOME, and the pod may choose a user that has none.
ENV HOME=/tmp
# The pod must run this as the engine's user.
USER 1000
