# shellcheck shell=bash disable=SC2154
# `./run test-portable`: lockstep::plan for other systems and processors, from Linux on x86-64.

portable=$deps/portable

set_up_cross_tools() {
  [[ -n $conda_tool ]] || fail "test-portable takes QEMU from conda-forge; install micromamba"
  conda_environment "$portable" qemu-execve-aarch64 pip fmt nlohmann_json cli11
  "$portable/bin/python3" -c 'import ziglang' 2>/dev/null ||
    "$portable/bin/pip" install --quiet --root-user-action=ignore ziglang >&2
  catch2=${LOCKSTEP_DEPS:-}/Catch2
  [[ -d $catch2/extras ]] && return
  catch2=$portable/Catch2
  [[ -d $catch2 ]] || git clone --quiet --depth 1 --branch v3.8.1 https://github.com/catchorg/Catch2.git "$catch2"
}

# cross TARGET ARGUMENTS: Zig's Clang, which brings each system's headers and libraries.
cross() {
  ZIG_GLOBAL_CACHE_DIR=$portable/cache "$portable/bin/python3" -m ziglang c++ -target "$1" -std=c++20 -O0 -g0 -Wall -Wextra \
    -Wno-nullability-completeness -DFMT_HEADER_ONLY "-I$top/include" "-I$top/tests" -isystem "$out" \
    -isystem "$catch2/extras" -idirafter "$portable/include" "${@:2}"
}

test_portable() {
  local out=$build_dir-portable catch2 header target
  set_up_cross_tools
  # Catch2 needs no configuring in its one-file form, so each of its headers stands for that.
  while read -r header; do
    mkdir -p "$out/${header%/*}"
    echo '#include <catch_amalgamated.hpp>' >"$out/$header"
  done < <(grep -rhoE 'catch2/[a-z_/]+\.hpp' "$top/tests" | sort --unique)
  printf '#include "%s"\n' "$top"/tests/plan/*.cpp "$top"/include/lockstep/plan/*.hpp >"$out/plan_tests.cpp"

  for target in aarch64-macos x86_64-windows-gnu; do
    say "$target: compiling the tests, and linking the plan example"
    cross $target -c "$out/plan_tests.cpp" -o "$out/plan_tests-$target.o"
    cross $target "$top/examples/plan/plan.cpp" -o "$out/plan-$target"
  done

  say "aarch64 Linux: building the tests, and running them under QEMU"
  printf '#include "%s"\n' "$out/plan_tests.cpp" "$top"/tests/parity/*.cpp "$top"/tests/core/{crc32c,seed}_test.cpp \
    "$top/tests/support/process.cpp" >"$out/all_tests.cpp"
  cross aarch64-linux-musl -O1 "-DLOCKSTEP_SOURCE_DIR=\"$top\"" '-DLOCKSTEP_EXAMPLES_DIR=""' '-DLOCKSTEP_PEERS=""' \
    "$out/all_tests.cpp" "$catch2/extras/catch_amalgamated.cpp" -o "$out/tests-aarch64"
  timeout 1200 "$portable/bin/qemu-execve-aarch64" "$out/tests-aarch64"
}
