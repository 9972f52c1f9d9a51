// Takes a caller's edits into the state. Compiled once for each instruction set, RF_ISA.
#include "../kernels.h"
#include "threads.h"
#include "vectors.h"

namespace rfkern::RF_ISA {
namespace {

constexpr int64_t kGrain = 32768;

template <Dtype Coarse, int N>
RF_INLINE void merge_at(const MergeLaunch& launch, int64_t at) {
  const auto held = load<float, N>(launch.held, at);
  const auto given = Block<float, N, 1>::read(launch.given, at, launch.given_type).parts[0];
  const auto rounded = widen<Coarse, N>(narrow<Coarse, N>(held));
  store<float, N>(launch.held, at, rounded == given ? held : given);
}

// The launch comes by value, so that the compiler knows that no store can change it.
template <Dtype Coarse>
void merge_range(const MergeLaunch launch, int64_t at, int64_t end) {
  constexpr int N = kLanes<float>;
  for (; at + N <= end; at += N) merge_at<Coarse, N>(launch, at);
  for (; at < end; ++at) merge_at<Coarse, 1>(launch, at);
}

}  // namespace

const char* merge(const MergeLaunch& launch, intptr_t threads) {
  const auto run =
      launch.coarse == Dtype::float16 ? merge_range<Dtype::float16> : merge_range<Dtype::bfloat16>;
  share_among(threads, launch.count / kGrain, [&](int64_t thread, int64_t team) {
    if (thread >= team) return;
    run(launch, launch.count * thread / team, launch.count * (thread + 1) / team);
  });
  return nullptr;
}

}  // namespace rfkern::RF_ISA
