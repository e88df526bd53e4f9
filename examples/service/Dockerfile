# A node in a container. No Docker engine has built or run this file. See docs/operations.md.
# From the repository's root: docker build -f examples/service/Dockerfile -t conduit .
FROM python:3.15-slim

# tini reaps the processes that handlers leave behind, and passes SIGTERM to the node alone.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md constraints.txt /usr/src/conduit/
COPY src /usr/src/conduit/src
RUN pip install --no-cache-dir --constraint /usr/src/conduit/constraints.txt '/usr/src/conduit[metrics]' \
    && useradd --create-home conduit \
    && install --directory --owner conduit --mode 700 /var/lib/conduit

USER conduit
WORKDIR /home/conduit
ENV CONDUIT_HOME=/var/lib/conduit
VOLUME /var/lib/conduit
HEALTHCHECK CMD ["conduit", "status", "--no-start"]
ENTRYPOINT ["tini", "--"]
CMD ["conduit", "up", "--foreground"]
