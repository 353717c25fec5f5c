# shellcheck shell=bash disable=SC2154
# ./run pack-deps, ./run test-gpu and ./run test-cuda-host.

# A prefix of conda-forge's builds, which run on any recent Linux, with the C++ runtime that they need.
pack_deps() {
  local folder=$1 from=$deps/small path
  [[ -n $conda_tool ]] || fail "pack-deps needs micromamba, mamba or conda; or put the libraries' sources in a folder"
  set_up_small_libraries
  mkdir -p "$folder"
  folder=$(cd "$folder" && pwd)
  (
    cd "$from" || exit
    shopt -s nullglob
    for path in include/{fmt,nlohmann,CLI,catch2} lib/lib{fmt,Catch2,CLI11,stdc++,gcc_s}* \
      {lib,share}/cmake/{fmt,nlohmann_json,CLI11,Catch2}*; do
      cp --archive --parents "$path" "$folder"
    done
  )
  say "$folder has $(du -sm "$folder" | cut -f1) MB; copy it with the sources, and name it in LOCKSTEP_DEPS"
}

# run_shards PROGRAM SPEC: several processes at a time, each with a share of the tests.
run_shards() {
  local program=$gpu_build/tests/$1 shards limit index failed=0 started=()
  # Every job has a rank on the first GPU, and Catch2 fails a shard that has no test.
  shards=$("$program" "$2" --list-tests --verbosity quiet | wc -l)
  for limit in 5 $(($(nproc) / 3 > 2 ? $(nproc) / 3 : 2)); do
    shards=$((shards < limit ? shards : limit))
  done
  ((shards > 0)) || return
  for ((index = 0; index < shards; index++)); do
    "$program" "$2" --order decl --shard-count "$shards" --shard-index "$index" --durations yes --colour-mode none \
      >"$gpu_build/shard-$index.txt" 2>&1 &
    started+=($!)
  done
  for index in "${!started[@]}"; do
    wait "${started[index]}" || failed=1
    cat "$gpu_build/shard-$index.txt"
  done
  return $failed
}

# over_nccl PROGRAM SPEC. With too few GPUs, each rank passes for a host, and NCCL uses sockets on loopback.
over_nccl() {
  if ((gpus >= 5)); then
    run_shards "$@"
  else
    LOCKSTEP_TEST_NCCL_ON_SHARED_GPU=1 run_shards "$@"
  fi
}

# Inductor cannot compile for a simulated device, so a rehearsal runs these on the CPU.
run_python_models() (
  [[ -z $simulated ]] || unset LOCKSTEP_TEST_DEVICE LOCKSTEP_SIMULATED_GPUS
  ctest --test-dir "$gpu_build/tests/python" --exclude-regex '^on a CPU|^python.architectures' --output-on-failure --parallel 4
)

run_bench() {
  local keys=(small_vs_ddp medium_vs_ddp large_vs_ddp overhead_vs_bare exact_vs_fast) how=(--device cuda --pairs 8)
  local optimised=$gpu_build-bench
  [[ -z $simulated ]] || how=(--device cpu --smoke)
  configure default "$optimised" -DFETCHCONTENT_FULLY_DISCONNECTED=ON && build "$optimised" benchmarks || return
  PYTHONPATH=$top/python "$peers/python3" "$top/tests/benchmarks/bench.py" --programs "$optimised/tests" --only "${keys[@]}" "${how[@]}"
}

# Each builds what it needs, so that it can be the only command on a fresh machine.
run_part() {
  case $1 in
  nccl) build "$gpu_build" gpu_test gpt minimal && over_nccl gpu_test '~[simulator]' ;;
  failures) build "$gpu_build" torch_test && over_nccl torch_test '[device][comm]' ;;
  train) build "$gpu_build" torch_test && over_nccl torch_test '[device][train]~[comm]' ;;
  run) build "$gpu_build" torch_test && over_nccl torch_test '[device][run]~[comm]~[train]' ;;
  rest) build "$gpu_build" torch_test && over_nccl torch_test '[device]~[comm]~[train]~[run]' ;;
  gloo) build "$gpu_build" torch_test && CUDA_VISIBLE_DEVICES=0 run_shards torch_test '[device][train]' ;;
  python) build "$gpu_build" python_test python_model && run_python_models ;;
  bench) run_bench ;;
  esac
}

prepare_gpu_suite() {
  simulated=${LOCKSTEP_SIMULATED_GPUS:-}
  if [[ -n $simulated ]]; then
    prepare_tests OFF
    gpu_build=$test_dir gpus=$simulated
    hardware="$gpus SIMULATED device(s) and a stand-in for NCCL, with the benchmark on the CPU; no real GPU"
    return
  fi
  has_gpu || fail "no NVIDIA GPU was found (nvidia-smi lists none); LOCKSTEP_SIMULATED_GPUS=1 rehearses without one"
  use_installed_wheel
  gpu_build=${LOCKSTEP_BUILD:-$top/build-gpu} gpus=$(gpu_count)
  hardware=$(nvidia-smi --query-gpu=name,driver_version --format=csv,noheader | paste -sd ';')
  [[ -z ${LOCKSTEP_DEPS:-} ]] || LOCKSTEP_DEPS=$(cd "$LOCKSTEP_DEPS" && pwd)
  configure test "$gpu_build" -DFETCHCONTENT_FULLY_DISCONNECTED=ON -DLOCKSTEP_TEST_BATCH=4
}

test_gpu() {
  local all=(nccl failures train run rest gloo python bench) part report verdict began failed=0
  (($# > 0)) || set -- "${all[@]}"
  for part; do
    [[ " ${all[*]} " == *" $part "* ]] || fail "test-gpu has no part $part; give some of: ${all[*]}"
  done
  prepare_gpu_suite
  export LOCKSTEP_TEST_DEVICE=cuda NCCL_IB_DISABLE=1
  report=$gpu_build/gpu-report.txt
  {
    echo "== $(date --utc +%FT%RZ) on $hardware"
    "$peers/python3" -c 'import torch; print("== PyTorch", torch.__version__, "with CUDA", torch.version.cuda)'
  } | tee -a "$report"
  for part; do
    began=$SECONDS verdict=passed
    run_part "$part" 2>&1 | tee -a "$report" || verdict=FAILED failed=1
    echo "== $part $verdict in $((SECONDS - began)) s" | tee -a "$report"
  done
  say "the report is $report"
  return $failed
}

# test_host_code_of VERSION [CTEST ARGS]: the version may be "newest".
test_host_code_of() {
  local version=${1#newest} folder=$build_dir-cuda-host-$1 PATH=$PATH
  local venv=$deps/wheel${version:+-$version}
  local peers=$venv/bin
  use_wheel
  pip_install safetensors
  # Without NDEBUG, LibTorch's RecordFunction would have another layout than the wheel was built with.
  configure test "$folder" -DLOCKSTEP_QUICK=ON -DLOCKSTEP_NULL_RUNTIME=ON '-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG'
  build "$folder" cuda_host_test
  ctest --test-dir "$folder/tests/cuda_host" --output-on-failure --no-tests=error --parallel "$jobs" "${@:2}"
}

test_cuda_host() {
  local wanted
  has_nvcc || fail "nvcc is missing; install the CUDA 13 toolkit, or set CUDA_HOME"
  export TORCH_CUDA_ARCH_LIST=9.0
  if [[ -z ${LOCKSTEP_DEPS:-} && -n $conda_tool ]]; then
    set_up_small_libraries
    LOCKSTEP_DEPS=$deps/small
  fi
  for wanted in ${LOCKSTEP_TORCH:-2.11 newest}; do
    test_host_code_of "$wanted" "$@"
  done
}
