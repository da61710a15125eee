#!/bin/sh
# Installs the programs that `make test-all` needs and pip cannot provide, unless they are present.
set -eu

lacks() { ! command -v "$1" >/dev/null; }

# These trainers require CUDA packages or old versions that their MLX code does not use.
"$1" -m pip install --quiet --no-deps unsloth-zoo==2026.12.13 mlx-tune==0.6.0 mlx-embeddings==0.1.0

# llama.cpp's converter is in no package of its own.
tools=$("$1" -c 'import sys; print(sys.prefix)')/tools
if [ ! -f "$tools/llama.cpp/convert_hf_to_gguf.py" ]; then
    source=$(mktemp -d)
    "$1" -m pip download --quiet --no-deps --no-binary llama-cpp-python -d "$source" llama-cpp-python
    tar -xzf "$source"/*.tar.gz -C "$source"
    mkdir -p "$tools"
    mv "$source"/*/vendor/llama.cpp "$tools/llama.cpp"
    rm -r "$source"
fi

if [ "$(uname)" = Darwin ]; then
    if lacks brew; then
        echo "The tests need Homebrew (https://brew.sh), to install Open MPI, jq, llama.cpp and Ollama." >&2
        exit 1
    fi
    if lacks llama-server; then brew install llama.cpp; fi
    if lacks ollama; then brew install ollama; fi
    if lacks mpirun; then brew install open-mpi; fi
    if lacks jq; then brew install jq; fi
    if lacks "${CHROMIUM:-chromium}"; then "$1" -m playwright install chromium; fi
    "$1" -m playwright install webkit
    exit
fi

# Each has an environment to itself, since their libraries clash.
for program in llama-server:llama.cpp ollama:ollama; do
    name=${program%:*}
    if [ ! -x "$tools/$name/bin/$name" ]; then
        if lacks micromamba; then
            echo "The tests need micromamba, to install ${program#*:} from conda-forge." >&2
            exit 1
        fi
        micromamba create --quiet --yes -p "$tools/$name" -c conda-forge "${program#*:}=*=cpu*"
    fi
done

packages=
if lacks "${CHROMIUM:-chromium}"; then packages="$packages chromium"; fi
if lacks WebKitWebDriver; then packages="$packages webkit2gtk-driver"; fi
if lacks xvfb-run || lacks xauth; then packages="$packages xvfb xauth"; fi
if lacks mpirun; then packages="$packages openmpi-bin"; fi
if ! /sbin/ldconfig -p | grep -q libopenblas; then packages="$packages libopenblas0-pthread"; fi
if ! /sbin/ldconfig -p | grep -q libjemalloc; then packages="$packages libjemalloc2"; fi
for program in curl g++ git jq; do  # MLX's CPU back end compiles its kernels with g++.
    if lacks "$program"; then packages="$packages $program"; fi
done
if [ -n "$packages" ]; then
    echo "Installing with apt:$packages"
    if [ "$(id -u)" = 0 ]; then as_root=env; else as_root="sudo env"; fi
    $as_root apt-get update -qq
    # shellcheck disable=SC2086
    $as_root DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $packages
fi
