// Work on torch's OpenMP threads.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

#include "../common/lanes.h"

namespace rfkern::RF_ISA {

// Calls work(thread, team), where at most `useful` threads are in the team. A thread whose number
// is past the team's size has no share.
template <class Work>
void share_among([[maybe_unused]] intptr_t threads, [[maybe_unused]] int64_t useful, Work work) {
#ifdef _OPENMP
  if (threads > 1 && useful > 1) {
    // Starting another number than torch does would make the runtime end and restart its threads.
#pragma omp parallel num_threads(threads)
    work(omp_get_thread_num(), least<int64_t>(useful, omp_get_num_threads()));
    return;
  }
#endif
  work(0, 1);
}

}  // namespace rfkern::RF_ISA
