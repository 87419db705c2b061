#!/bin/sh
# Usage: run.sh BUILD
# All that needs a GPU: the kernels, also under compute-sanitizer; the equality tests; and the race against PyTorch.
# With fewer GPUs than ranks, ranks share them and talk through Gloo; otherwise through NCCL.
set -eu
build=$1
bin=$build/bin
cd "$(dirname "$0")/../.."

"$bin/pipewright" env | tee /dev/stderr | grep -q '^GPU 0' || { echo "This needs a GPU, and a build with CUDA." >&2; exit 1; }
"$bin/engine_test" --gtest_filter='Gpu.Kernels*'
for tool in memcheck racecheck synccheck; do
  compute-sanitizer --tool $tool --error-exitcode 1 "$bin/engine_test" --gtest_filter='Gpu.Kernels*'
done
for ranks in 1 2 4; do
  "$bin/pipewright" launch -n $ranks -- "$bin/engine_test" --gtest_filter='Gpu.*:DeadRows.*:Equality.*:Masters.*:Parallel*:Precision.*:Property.*:Sharding.*:StaticMode.*:Checkpoint.*'
done
python -m bench.race --device gpu --build "$build"
