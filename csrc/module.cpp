// The Python module. It takes addresses and sizes, which rfkern/kernels/contract.py has checked.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "kernels.h"

namespace py = pybind11;

namespace rfkern {
namespace {

// Below this a launch is shorter than handing the interpreter to another thread.
constexpr int64_t kElementsWorthReleasing = 16384;

template <class T = void>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

template <class Entry, class Arguments>
void run(Entry kernel, const Arguments& launch, int64_t elements, intptr_t context) {
  if (elements == 0) return;
  std::optional<py::gil_scoped_release> released;
  if (elements >= kElementsWorthReleasing) released.emplace();
  if (const char* error = kernel(launch, context)) {
    throw std::runtime_error(std::string("the kernel did not launch: ") + error);
  }
}

// The operands that stay the same through a run, bound once.
class Step {
 public:
  Step(uintptr_t kernel, int device, int64_t rows, int64_t width, int state_type, uintptr_t table,
       int64_t record_words, bool record_per_row, uintptr_t row_table, uintptr_t planes,
       int64_t plane_stride, uintptr_t times, uintptr_t seeds, bool seed_per_row, uintptr_t scales,
       bool scale_per_row, uintptr_t target, int target_type, bool target_per_row,
       uintptr_t failure)
      : kernel_(pointer<Kernels>(kernel)->step) {
    bound_.device = device, bound_.rows = rows, bound_.width = width;
    bound_.state_type = Dtype(state_type);
    bound_.table = pointer(table), bound_.record_words = record_words;
    bound_.record_per_row = record_per_row, bound_.row_table = pointer<Row>(row_table);
    bound_.planes = pointer(planes), bound_.plane_stride = plane_stride;
    bound_.times = pointer(times);
    bound_.seeds = pointer<uint64_t>(seeds), bound_.seed_per_row = seed_per_row;
    bound_.scales = pointer(scales), bound_.scale_per_row = scale_per_row;
    bound_.target = pointer(target), bound_.target_type = Dtype(target_type);
    bound_.target_per_row = target_per_row;
    bound_.failure = pointer<int64_t>(failure);
  }

  void launch(int64_t stage, int needs, uintptr_t source, int source_type, uintptr_t dest,
              int dest_type, intptr_t context) const {
    Launch launch = bound_;
    launch.stage = stage, launch.needs = {needs};
    launch.source = pointer(source), launch.source_type = Dtype(source_type);
    launch.dest = pointer(dest), launch.dest_type = Dtype(dest_type);
    run(kernel_, launch, launch.rows * launch.width, context);
  }

 private:
  Kernel kernel_;
  Launch bound_{};
};

template <class T>
Head<T> head_from(const std::array<double, 8>& words) {
  return {T(words[0]),
          T(words[1]),
          T(words[2]),
          T(words[3]),
          {T(words[4]), T(words[5]), T(words[6]), 0}};
}

// A stage with no planes. Without `records`, its record comes by value and needs no upload.
void launch_immediate(uintptr_t kernel, int device, int64_t rows, int64_t width,
                      const std::array<double, 8>& head, uintptr_t records, bool record_per_row,
                      uint64_t seed, uintptr_t seeds, bool seed_per_row, uintptr_t source,
                      int source_type, uintptr_t target, int target_type, bool target_per_row,
                      uintptr_t dest, int dest_type, intptr_t context) {
  Launch launch{};
  launch.device = device, launch.rows = rows, launch.width = width;
  launch.needs = {int(head[0])};
  launch.table = pointer(records), launch.record_words = kShortWords;
  launch.record_per_row = record_per_row;
  launch.seed = seed, launch.seeds = pointer<uint64_t>(seeds), launch.seed_per_row = seed_per_row;
  launch.source = pointer(source), launch.source_type = Dtype(source_type);
  launch.target = pointer(target), launch.target_type = Dtype(target_type);
  launch.target_per_row = target_per_row;
  launch.dest = pointer(dest), launch.dest_type = Dtype(dest_type);
  if (launch.dest_type == Dtype::float64) {
    launch.state_type = Dtype::float64, launch.immediate.wide = head_from<double>(head);
  } else {
    launch.state_type = Dtype::float32, launch.immediate.single = head_from<float>(head);
  }
  run(pointer<Kernels>(kernel)->step, launch, rows * width, context);
}

void launch_probe(uintptr_t kernel, int device, int64_t count, int64_t rows, int64_t width,
                  uintptr_t values, int type, uintptr_t sums, bool gaussian, int64_t first,
                  uint64_t seed, uintptr_t seeds, bool seed_per_row, int64_t draw, uintptr_t draws,
                  intptr_t context) {
  ProbeLaunch launch{};
  launch.device = device, launch.count = count, launch.rows = rows, launch.width = width;
  launch.values = pointer(values), launch.type = Dtype(type), launch.sums = pointer(sums);
  launch.gaussian = gaussian, launch.first = first;
  launch.seed = seed, launch.seeds = pointer<uint64_t>(seeds), launch.seed_per_row = seed_per_row;
  launch.draw = draw, launch.draws = pointer<int64_t>(draws);
  run(pointer<Kernels>(kernel)->probe, launch, count * rows * width, context);
}

void launch_formula(uintptr_t kernel, int device, int64_t rows, std::string_view code,
                    const std::vector<double>& constants, std::string_view results,
                    const std::vector<std::tuple<uintptr_t, int64_t, double>>& columns,
                    uintptr_t records, int type, intptr_t context) {
  FormulaLaunch launch{rows, Dtype(type), device, {}, pointer(records), {}};
  Formula& formula = launch.formula;
  if (code.size() > sizeof formula.code || constants.size() > kMostConstants ||
      results.size() != kShortWords || columns.size() > kInputs) {
    throw std::length_error("the formula does not fit");
  }
  formula.length = code.size() / sizeof(Instruction);
  memcpy(formula.code, code.data(), code.size());
  memcpy(formula.results, results.data(), results.size());
  std::copy(constants.begin(), constants.end(), formula.constants);
  Column* column = launch.columns;
  for (const auto& [values, stride, number] : columns)
    *column++ = {pointer(values), stride, number};
  run(pointer<Kernels>(kernel)->formula, launch, rows, context);
}

void launch_merge(uintptr_t kernel, int64_t count, uintptr_t held, uintptr_t given, int given_type,
                  int coarse, intptr_t context) {
  const MergeLaunch launch{count, pointer<float>(held), pointer(given), Dtype(given_type),
                           Dtype(coarse)};
  run(pointer<Kernels>(kernel)->merge, launch, count, context);
}

uintptr_t address_of(const Kernels& kernels) { return reinterpret_cast<uintptr_t>(&kernels); }

// The instruction sets that this processor has, fastest first.
py::dict cpu_kernels() {
  py::dict kernels;
#ifdef RF_WITH_X86
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    kernels["avx512"] = address_of(avx512::kKernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    kernels["avx2"] = address_of(avx2::kKernels);
  }
#endif
  kernels["baseline"] = address_of(baseline::kKernels);
  return kernels;
}

}  // namespace
}  // namespace rfkern

PYBIND11_MODULE(_native, module) {
  using namespace rfkern;
  py::class_<Step>(module, "Step")
      .def(py::init<uintptr_t, int, int64_t, int64_t, int, uintptr_t, int64_t, bool, uintptr_t,
                    uintptr_t, int64_t, uintptr_t, uintptr_t, bool, uintptr_t, bool, uintptr_t, int,
                    bool, uintptr_t>())
      .def("launch", &Step::launch);
  module.def("launch_immediate", &launch_immediate);
  module.def("launch_probe", &launch_probe);
  module.def("launch_formula", &launch_formula);
  module.def("launch_merge", &launch_merge);
  module.def("cpu_kernels", &cpu_kernels);
  module.attr("source_digest") = RF_SOURCE_DIGEST;
#ifdef RF_WITH_CUDA
  module.attr("cuda_kernel") = address_of(cuda::kKernels);
  module.def("cuda_problem", &cuda::problem);
#else
  module.attr("cuda_kernel") = 0;
  module.def("cuda_problem", [](int) { return "rfkern was built without nvcc"; });
#endif
}
