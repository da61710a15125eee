# Tells us of a change in mlx-lm before it is released.
name: mlx-lm main

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - name: Install
        run: |
          uv venv --seed --python 3.13
          uv pip install --editable '.[test]'
          uv pip install --reinstall-package mlx-lm 'mlx-lm @ git+https://github.com/ml-explore/mlx-lm'
          touch .venv/.has-test
      - run: make test ARGS='-m "not external"'
