name: test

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
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2

      - name: Install bubblewrap, for the tests of model-written code
        run: |
          sudo apt-get update -q
          sudo apt-get install -qy bubblewrap
          # Ubuntu denies it the user namespaces that it needs.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Find the runner's Chromium, for the tests of the page
        run: chromium --version
      - name: Install llama.cpp, for the tests of GGUF exports
        run: |
          llama=$RUNNER_TEMP/llama
          micromamba create --quiet --yes --prefix "$llama/env" --channel conda-forge 'llama.cpp=*=cpu*'
          ln -s "$llama"/env/bin/llama-* "$llama"
          echo "$llama" >> "$GITHUB_PATH"
      - name: Install PyTorch's CPU build
        run: |
          python -m venv .venv
          pipx run uv pip install --python .venv --torch-backend=cpu -c constraints.txt torch

      - run: make test

  audit:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # Without --strict, it passes even if it could look up no package.
      - run: pipx run pip-audit --strict --no-deps --disable-pip -r constraints.txt
