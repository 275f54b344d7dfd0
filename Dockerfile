# A worker with the packages in definitions/shop. Give your own with --build-arg DEFINITIONS=folder.
FROM python:3.13-slim

COPY pyproject.toml README.md /source/
COPY worker /source/worker
RUN pip install --no-cache-dir /source && useradd --create-home enlist

ARG DEFINITIONS=definitions/shop
USER enlist
WORKDIR /home/enlist
COPY --chown=enlist ${DEFINITIONS} definitions

ENTRYPOINT ["enlist"]
CMD ["worker", "--http", "0.0.0.0:8421"]
