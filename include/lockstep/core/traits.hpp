#pragma once

namespace lockstep::detail {

template <class T, template <class...> class Template>
inline constexpr bool instance_of = false;
template <template <class...> class Template, class... Args>
inline constexpr bool instance_of<Template<Args...>, Template> = true;

}  // namespace lockstep::detail
