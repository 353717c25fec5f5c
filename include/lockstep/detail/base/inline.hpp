#pragma once

// A header `x.hpp` declares, and `x_inl.hpp` defines. By default the first includes the second, and the
// definitions are inline. Under LOCKSTEP_COMPILED only the files of src/ include it.
#ifdef LOCKSTEP_COMPILED
#define LOCKSTEP_INLINE
#else
#define LOCKSTEP_INLINE inline
#endif
