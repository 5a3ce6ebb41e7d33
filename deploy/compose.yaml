# Needs POSTGRES_PASSWORD in .env, and fullchain.pem and privkey.pem in tls/. See docs/operations/deployment.md.
name: skyweb

x-skyweb: &skyweb
  image: localhost/skyweb
  pull_policy: never
  env_file: skyweb.env
  environment:
    SKYWEB_DATABASE_URL: postgres://skyweb:${POSTGRES_PASSWORD:?put it in deploy/.env}@database/skyweb
  volumes: [home:/var/lib/skyweb]
  network_mode: service:network
  restart: unless-stopped
  depends_on:
    migrate: {condition: service_completed_successfully}

services:
  # Holds the network namespace that the server's containers share, so that each can restart without the others.
  network:
    image: localhost/skyweb
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: sleep infinity
    ports: ["80:80", "443:443"]
    restart: unless-stopped

  database:
    image: docker.io/library/postgres:17
    environment:
      POSTGRES_USER: skyweb
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck: {test: pg_isready --host 127.0.0.1 --username skyweb, interval: 2s, retries: 60}
    restart: unless-stopped

  migrate:
    <<: *skyweb
    command: skyweb manage migrate
    restart: "no"
    depends_on:
      database: {condition: service_healthy}

  web-1:
    <<: *skyweb
    command: daphne --verbosity 0 --port 8001 skyweb.asgi:application

  web-2:
    <<: *skyweb
    command: daphne --verbosity 0 --port 8002 skyweb.asgi:application

  scheduler:
    <<: *skyweb
    command: skyweb manage scheduler

  proxy:
    image: docker.io/library/nginx:1.28
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro", "./tls:/etc/skyweb/tls:ro"]
    network_mode: service:network
    restart: unless-stopped

volumes:
  database:
  home:
