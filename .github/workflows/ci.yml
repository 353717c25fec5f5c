name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # The parts of .ci/run, and two slower checks. Together their environments would not fit on one runner's disk.
  ci:
    name: ${{ matrix.command }}
    strategy:
      fail-fast: false
      matrix:
        command: [test --all, lint, build-cuda, test --all -L long, test-headers]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      CCACHE_DIR: ${{ github.workspace }}/.deps/ccache
      CCACHE_MAXSIZE: 500M
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: .deps/ccache
          key: ccache-${{ matrix.command }}-${{ github.sha }}
          restore-keys: ccache-${{ matrix.command }}-
      - run: ./run ${{ matrix.command }}
      - if: matrix.command == 'test --all'
        run: sudo --preserve-env env "PATH=$PATH" ./run test-slurm
