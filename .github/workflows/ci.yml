name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # The parts of .ci/run, and the slower checks. Together their environments would not fit on one runner's disk.
  ci:
    name: ${{ matrix.command }}
    strategy:
      fail-fast: false
      matrix:
        command: [test --all, lint, build-cuda, test --all -L long, test-headers, test-models, test-portable]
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

  # The wheels are too large to share a disk, and CMake needs the CUDA toolkit to read their package files.
  cuda-host:
    name: test-cuda-host, ${{ matrix.torch }}
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11", newest]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      LOCKSTEP_TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install the CUDA toolkit
        run: |
          wget -q https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64/cuda-keyring_1.1-1_all.deb
          sudo dpkg --install cuda-keyring_1.1-1_all.deb
          sudo apt-get update -qq
          sudo apt-get install -qq --no-install-recommends cuda-nvcc-13-0 cuda-libraries-dev-13-0 cuda-nvtx-13-0
      - run: ./run test-cuda-host
