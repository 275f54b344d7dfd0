# Both servers, the migration, workers and the console. See docs/operations.md.
name: enlist

x-enlist: &enlist
  build: .
  environment: &settings
    ENLIST_DATABASE_URL: postgresql://enlist:${ENLIST_PASSWORD:-enlist}@postgres:5432/enlist
    ENLIST_BROKER_URL: amqp://enlist:${ENLIST_PASSWORD:-enlist}@rabbitmq:5672/
  depends_on:
    migrate: {condition: service_completed_successfully}
  restart: unless-stopped

x-checks: &checks
  interval: 5s
  timeout: 10s
  start_period: 60s

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, max_connections=200, -c, max_prepared_transactions=100]
    environment:
      POSTGRES_USER: enlist
      POSTGRES_PASSWORD: ${ENLIST_PASSWORD:-enlist}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      <<: *checks
      # Over TCP, since the image first runs a server on its socket alone, to set itself up.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=enlist]
    restart: unless-stopped

  rabbitmq:
    image: rabbitmq:4.2
    hostname: rabbitmq  # its data is filed under this name
    environment:
      RABBITMQ_DEFAULT_USER: enlist
      RABBITMQ_DEFAULT_PASS: ${ENLIST_PASSWORD:-enlist}
    ports: ["127.0.0.1:5672:5672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    healthcheck:
      <<: *checks
      # As root, an early check could create a cookie file that the server cannot read.
      test: [CMD, gosu, rabbitmq, rabbitmq-diagnostics, --quiet, check_port_connectivity]
    restart: unless-stopped

  migrate:
    <<: *enlist
    command: [migrate]
    depends_on:
      postgres: {condition: service_healthy}
      rabbitmq: {condition: service_healthy}
    restart: "no"

  worker:
    <<: *enlist
    command: [worker, --http, "0.0.0.0:8421"]
    stop_grace_period: 35s  # the worker's own 25 s, and time to roll back
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8421/ready')"]

  console:
    <<: *enlist
    command: [console, --http, "0.0.0.0:8420"]
    environment:
      <<: *settings
      ENLIST_CONSOLE_TOKEN: ${ENLIST_CONSOLE_TOKEN:-enlist-on-loopback}
    ports: ["127.0.0.1:8420:8420"]
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8420/live')"]

volumes:
  postgres:
  rabbitmq:
