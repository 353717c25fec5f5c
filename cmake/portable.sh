# shellcheck shell=bash disable=SC2154
# `./run test-portable`: lockstep::plan for other systems and processors, from Linux on x86-64.

portable=$deps/portable
portable_libraries=$deps/portable-aarch64

set_up_cross_compilers() {
  [[ -n $conda_tool ]] || fail "test-portable takes its compilers and QEMU from conda-forge; install micromamba"
  conda_environment "$portable" gxx_impl_linux-aarch64 qemu-execve-aarch64 pip
  "$portable/bin/python3" -c 'import ziglang' 2>/dev/null ||
    "$portable/bin/pip" install --quiet --root-user-action=ignore ziglang >&2
  CONDA_SUBDIR=linux-aarch64 conda_environment "$portable_libraries" fmt nlohmann_json cli11 'catch2>=3'
}

test_portable() {
  set_up_cross_compilers
  local out=$build_dir-portable target
  local flags=(-std=c++20 -Wall -Wextra -Werror "-I$top/include" "-I$top/tests" -isystem "$portable_libraries/include"
    -DFMT_HEADER_ONLY)
  mkdir -p "$out"
  printf '#include "%s"\n' "$top"/tests/plan/*.cpp "$top"/include/lockstep/plan/*.hpp >"$out/plan_tests.cpp"

  for target in aarch64-macos x86_64-macos x86_64-windows-gnu; do
    say "$target: compiling the tests, and linking the plan example"
    local zig=("$portable/bin/python3" -m ziglang c++ -target "$target" -O0 -g0 "${flags[@]}")
    ZIG_GLOBAL_CACHE_DIR=$portable/cache "${zig[@]}" -c "$out/plan_tests.cpp" -o "$out/plan_tests-$target.o"
    ZIG_GLOBAL_CACHE_DIR=$portable/cache "${zig[@]}" "$top/examples/plan/plan.cpp" -o "$out/plan-$target"
  done

  say "aarch64 Linux: building the tests, and running them under QEMU"
  printf '#include "%s"\n' "$top"/tests/parity/*.cpp "$top"/tests/core/{crc32c,seed}_test.cpp \
    "$top"/tests/support/{faults,process}.cpp | cat "$out/plan_tests.cpp" - >"$out/all_tests.cpp"
  "$portable/bin/aarch64-conda-linux-gnu-g++" -O1 "${flags[@]}" "-DLOCKSTEP_SOURCE_DIR=\"$top\"" \
    '-DLOCKSTEP_EXAMPLES_DIR=""' '-DLOCKSTEP_PEERS=""' "$out/all_tests.cpp" -o "$out/tests-aarch64" -pthread \
    "-L$portable_libraries/lib" "-Wl,-rpath,$portable_libraries/lib" -lCatch2Main -lCatch2
  timeout 1200 "$portable/bin/qemu-execve-aarch64" -L "$portable/aarch64-conda-linux-gnu/sysroot" "$out/tests-aarch64"
}
