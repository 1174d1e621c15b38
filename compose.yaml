# docs/deployment.md says what to put in .env, and how to set up the TLS proxy in front of port 8000.
name: kernova

x-kernova: &kernova
  build: .
  # Reaps what stdio tool servers leave behind.
  init: true
  env_file: .env
  environment:
    DATABASE_URL: postgres://kernova:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/kernova
    REDIS_URL: redis://redis:6379/0
    KERNOVA_PUBLIC_URL: ${KERNOVA_PUBLIC_URL:?set it in .env}
    # The host's proxy arrives from the bridge network's gateway, which Docker picks from the private ranges.
    KERNOVA_TRUSTED_PROXIES: ${KERNOVA_TRUSTED_PROXIES:-10.0.0.0/8,172.16.0.0/12,192.168.0.0/16}
    KERNOVA_SECRET_KEY: ${KERNOVA_SECRET_KEY:?set it in .env}
    KERNOVA_ENCRYPTION_KEYS: ${KERNOVA_ENCRYPTION_KEYS:?set it in .env}
  restart: unless-stopped
  depends_on:
    migrate:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

services:
  migrate:
    <<: *kernova
    command: [migrate]
    restart: "no"
    depends_on:
      postgres:
        condition: service_healthy

  web:
    <<: *kernova
    command: [web, --host, 0.0.0.0]
    # Keep it on loopback: whatever reaches this port arrives from a trusted address.
    ports: ["127.0.0.1:8000:8000"]
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 10s
      timeout: 5s
      start_period: 30s

  worker:
    <<: *kernova
    command: [worker]
    # Time for model calls in flight to finish, so that none is paid for twice.
    stop_grace_period: 10m
    deploy:
      replicas: 2

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: kernova
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, kernova]
      interval: 2s
      retries: 30

  redis:
    image: redis:7
    # It holds only wake-up messages and request counts, so nothing needs saving.
    command: [redis-server, --save, ""]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30

volumes:
  postgres:
