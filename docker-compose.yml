# Prefect on PostgreSQL, and a runner for the domains in $PROJECT/domainbridge.toml.
# docs/operating.md lists the variables to put in .env.
name: domainbridge

x-image: &image
  build:
    context: .
    args:
      UID: ${PROJECT_UID:-1000}
  restart: unless-stopped
  init: true

x-runner: &runner
  <<: *image
  command: [domainbridge, serve]
  environment:
    PREFECT_API_URL: http://server:4200/api
    PREFECT_UI_URL: http://127.0.0.1:4200
    PREFECT_API_AUTH_STRING: ${PREFECT_AUTH:?set PREFECT_AUTH to USER:PASSWORD}
    PREFECT_RUNNER_SERVER_ENABLE: "true"
  volumes:
    - runner-data:/data
    - type: bind
      source: ${PROJECT:?set PROJECT to the folder that holds domainbridge.toml}
      target: /project
  depends_on:
    server:
      condition: service_healthy
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://localhost:8080/health')"]
    interval: 30s
    start_period: 60s

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_DB: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes:
      - postgres-data:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, prefect]
      interval: 5s
      retries: 12

  server:
    <<: *image
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      PREFECT_SERVER_DATABASE_DRIVER: postgresql+asyncpg
      PREFECT_SERVER_DATABASE_HOST: postgres
      PREFECT_SERVER_DATABASE_PORT: "5432"
      PREFECT_SERVER_DATABASE_NAME: prefect
      PREFECT_SERVER_DATABASE_USER: prefect
      PREFECT_SERVER_DATABASE_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
      PREFECT_SERVER_API_AUTH_STRING: ${PREFECT_AUTH:?set PREFECT_AUTH to USER:PASSWORD}
      PREFECT_SERVER_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
      PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED: events,flow_runs
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /data/ui
    ports:
      - 127.0.0.1:4200:4200
    volumes:
      - server-data:/data
    depends_on:
      postgres:
        condition: service_healthy
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:4200/api/ready')"]
      interval: 10s
      start_period: 90s

  runner: *runner

  runner-gpu:
    <<: *runner
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  postgres-data:
  server-data:
  runner-data:
