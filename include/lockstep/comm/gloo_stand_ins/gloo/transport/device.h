// Stand-in: see ../context.h.
#pragma once

namespace gloo::transport {
class Device;
}
