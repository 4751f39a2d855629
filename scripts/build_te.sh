#!/bin/sh
# Builds Transformer Engine's torch binding, with no CUDA toolkit, for the tests of its modules.
# Usage: build_te.sh PYTHON TARGET_FOLDER VERSION
set -eu
python=$1 target=$2 version=$3
nvidia=$("$python" -c 'import nvidia; print(list(nvidia.__path__)[0])')
cuda=$("$python" -c 'import torch; print(torch.version.cuda)')
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
install() { "$python" -m pip install --quiet --disable-pip-version-check "$@"; }

# The build's dependencies change nothing else, so they go into the environment itself.
install ninja wheel 'nvidia-cudnn-frontend>=1.29'

# torch's own wheels hold the other CUDA headers.
install --no-deps --target "$scratch" "nvidia-cuda-crt==$cuda.*" "nvidia-cuda-cccl==$cuda.*"
headers="$scratch/nvidia/cu13/include"

export CPLUS_INCLUDE_PATH="$nvidia/cu13/include:$nvidia/cudnn/include:$nvidia/nccl/include:$headers"

# Most of the time would go on reading torch's headers 33 times, so they are compiled once.
torch=$("$python" -c 'import torch; print(torch.__path__[0])')
python_headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
echo '#include <torch/extension.h>' >"$scratch/torch.h"
${CXX:-c++} -x c++-header "$scratch/torch.h" -std=c++20 -fPIC -fno-strict-overflow \
  -fvisibility=hidden -DNDEBUG -DUSE_NCCL -DTORCH_API_INCLUDE_EXTENSION_H -I"$python_headers" \
  -I"$torch/include" -I"$torch/include/torch/csrc/api/include"

# The kernels are TE's prebuilt ones. The binding is unoptimised, so never time its host code.
printf '#!/bin/sh\nexec %s -include "%s" "$@" -O0\n' "${CXX:-c++}" "$scratch/torch.h" >"$scratch/c++"
chmod +x "$scratch/c++"

export CXX="$scratch/c++" NVTE_PYTORCH_FORCE_BUILD=TRUE
PATH="$(cd "$(dirname "$python")" && pwd):$PATH"
install --no-deps --no-build-isolation --upgrade --target "$target" \
  "transformer-engine==$version" "transformer-engine-cu13==$version" \
  "transformer-engine-torch==$version"
