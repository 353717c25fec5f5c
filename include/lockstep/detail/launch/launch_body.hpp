#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/comm/launch_options.hpp>

#include <concepts>
#include <functional>
#include <type_traits>

namespace lockstep::detail {

template <class Body>
concept LaunchBody =
    std::invocable<Body&, Group&> && (std::is_void_v<std::invoke_result_t<Body&, Group&>> ||
                                      std::same_as<std::invoke_result_t<Body&, Group&>, int>);

using RankBody = std::function<int(Group&)>;

int launch_body(int argc, char** argv, const LaunchOptions& options, const RankBody& body);

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/launch/launch_inl.hpp>
#endif
