# From the top of a clone: docker build --file deploy/Dockerfile --tag skyweb .
ARG BASE=docker.io/library/python:3.13-slim
FROM $BASE

# ssh is for SSH hosts and Slurm. tini forwards signals, and reaps the orphans of tunnels and local agents.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client tini \
    && rm -r /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /var/lib/skyweb skyweb \
    && python3 -m venv /opt/skyweb
ENV PATH=/opt/skyweb/bin:$PATH SKYWEB_HOME=/var/lib/skyweb/home

COPY . /usr/src/skyweb
RUN pip install --no-cache-dir '/usr/src/skyweb[aws,gcp,kubernetes,sso]'

USER 10001
WORKDIR /var/lib/skyweb
ENTRYPOINT ["tini", "--"]
CMD ["skyweb", "up", "--host", "0.0.0.0"]
