name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        # The oldest that rollq supports, and the image's.
        python: ["3.11", "3.13"]
    env:
      ROLLQ_TEST_CONTAINERS: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
      - name: Use the NATS and PostgreSQL that the deployments pin
        # Tests that stop their own servers run local programs, so nats-server is copied out of its image.
        run: |
          image=$(yq .services.nats.image deploy/compose.yaml)
          echo "ROLLQ_TEST_NATS_IMAGE=$image" >> "$GITHUB_ENV"
          echo "ROLLQ_TEST_POSTGRES_IMAGE=$(yq .services.postgres.image deploy/compose.yaml)" >> "$GITHUB_ENV"
          mkdir "$RUNNER_TEMP/bin"
          # shellcheck disable=SC2016
          docker run --rm "$image" sh -c 'cat "$(command -v nats-server)"' > "$RUNNER_TEMP/bin/nats-server"
          chmod +x "$RUNNER_TEMP/bin/nats-server"
          "$RUNNER_TEMP/bin/nats-server" --version
          echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
      - name: Install torch without CUDA
        run: |
          python -m venv .venv
          .venv/bin/pip install --constraint constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
      - run: make lint
      - run: make test
      - run: make test-whole
      - run: sudo apt-get update && make check-deploy

  systems:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Install torch without CUDA
        run: |
          python -m venv .venv
          .venv/bin/pip install --constraint constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
      - name: Trust Debian's archive, which has the current nats-server
        run: sudo apt-get update && sudo apt-get install --yes debian-archive-keyring
      - run: make test-systems ARGS="lowest nats postgres pgbouncer sqlite"
      - name: Fill small disks, which takes root to mount
        run: sudo --preserve-env=PATH scripts/test-systems .venv disks

  integrations:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install torch without CUDA
        run: |
          python -m venv .venv
          .venv/bin/pip install --constraint constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
      - run: make test-integrations

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    defaults:
      run:
        working-directory: deploy
    steps:
      - uses: actions/checkout@v5
      - run: ./make-passwords > .env
      - run: docker compose build
      - name: The image is not root and has no torch
        run: |
          docker run --rm --entrypoint python rollq:0.3.0 -c "
          import importlib.util, os
          assert os.getuid() != 0
          assert importlib.util.find_spec('torch') is None"
      - run: docker compose up --wait
      - name: Send a batch through
        run: docker compose run --rm smoke
      - if: failure()
        run: docker compose logs
      - if: always()
        run: docker compose down --volumes
