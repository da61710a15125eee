name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.os }}, ${{ matrix.resolution }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-15] # macos-15 is Apple silicon.
        resolution: [lowest-direct, highest]
        include:
          - { resolution: lowest-direct, python: "3.11" }
          - { resolution: highest, python: "3.15" }
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - name: Install
        env:
          PYTHON: ${{ matrix.python }}
          RESOLUTION: ${{ matrix.resolution }}
          UV_TORCH_BACKEND: cpu
        run: |
          uv venv --seed --python "$PYTHON"
          uv pip install --resolution "$RESOLUTION" --editable '.[test-all]'
          touch .venv/.has-test-all
      - name: Use the runner's Chrome
        if: runner.os == 'Linux'
        run: echo "CHROMIUM=$(command -v google-chrome)" >> "$GITHUB_ENV"
      - uses: mamba-org/setup-micromamba@v2
        if: runner.os == 'Linux'
      - run: make test-all

  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint
