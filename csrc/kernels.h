// The step kernel's entry points. Each is a rfkern::Kernel.
#pragma once

#include "common/contract.h"

namespace rfkern {

namespace baseline {
const char* step(const Launch& launch, intptr_t threads);
}

namespace avx2 {
const char* step(const Launch& launch, intptr_t threads);
}

namespace avx512 {
const char* step(const Launch& launch, intptr_t threads);
}

namespace cuda {
const char* step(const Launch& launch, intptr_t stream);

// Null if this build can run on `device`, else the reason why not.
const char* probe(int device);
}  // namespace cuda

}  // namespace rfkern
