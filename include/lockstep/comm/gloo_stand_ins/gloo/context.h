// Some builds of LibTorch contain Gloo but not its headers, which ProcessGroupGloo.hpp includes. That class
// holds Gloo's types only through pointers, so these declarations are enough to use it. The build adds this
// folder to the include path only where the real headers are missing.
#pragma once

#include <chrono>

namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};

namespace transport {
class UnboundBuffer;
}

}  // namespace gloo
