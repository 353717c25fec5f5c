#pragma once

namespace lockstep {

/// The unsigned little-endian integers of a file that has no header. A value is the bytes of one token.
enum class RawTokens { uint8 = 1, uint16 = 2, uint32 = 4, uint64 = 8 };

}  // namespace lockstep
