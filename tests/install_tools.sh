#!/bin/sh
# Installs the programs that the tests need and pip cannot give. It does nothing if they are there.
set -eu

lacks() { ! command -v "$1" >/dev/null; }

if [ "$(uname)" = Darwin ]; then
    if lacks mpirun; then brew install open-mpi; fi
    if lacks jq; then brew install jq; fi
    if lacks "${CHROMIUM:-chromium}"; then "$1" -m playwright install chromium; fi
    "$1" -m playwright install webkit
    exit
fi

packages=
if lacks "${CHROMIUM:-chromium}"; then packages="$packages chromium"; fi
if lacks WebKitWebDriver; then packages="$packages webkit2gtk-driver"; fi
if lacks xvfb-run || lacks xauth; then packages="$packages xvfb xauth"; fi
if lacks mpirun; then packages="$packages openmpi-bin"; fi
if ! /sbin/ldconfig -p | grep -q libopenblas; then packages="$packages libopenblas0-pthread"; fi
if ! /sbin/ldconfig -p | grep -q libjemalloc; then packages="$packages libjemalloc2"; fi
for program in g++ git jq; do  # MLX's CPU back end compiles its kernels with g++.
    if lacks "$program"; then packages="$packages $program"; fi
done
if [ -n "$packages" ]; then
    echo "Installing with apt:$packages"
    if [ "$(id -u)" = 0 ]; then as_root=env; else as_root="sudo env"; fi
    $as_root apt-get update -qq
    # shellcheck disable=SC2086
    $as_root DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $packages
fi
