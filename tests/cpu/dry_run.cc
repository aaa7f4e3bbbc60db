// Runs the CPU kernels' planning and sharing on any number of pretended threads, and counts the
// work in place of doing it.
//
// Each line of input is a call: threads, backward, rows, and the members of Shape.
// Each line of output has the elements that the passes cover, those of the busiest threads, and
// the partial sums that the busiest threads merge.
#include <algorithm>
#include <iostream>
#include <vector>

#include "xla_ffi/cpu/merge.h"
#include "xla_ffi/cpu/run.h"
#include "xla_ffi/cpu/slab.h"

namespace jaxnorm::cpu {
namespace {

struct Work {
  int64_t elements = 0, sums = 0;
};

// What the present thread has done or waited for, and what all have covered.
Work elapsed;
int64_t covered;

void Cover(int64_t elements) { elapsed.elements += elements, covered += elements; }

void CoverBlock(const Block& block, int64_t) { Cover(block.rows * block.lanes * block.length); }

void CoverRows(const Call& call, const RowTask& task) {
  const int64_t passes = call.op == Op::kForward || call.op == Op::kBackward ? 2 : 1;
  Cover(passes * (task.end - task.begin) * call.shape.outer * task.channels);
}

}  // namespace

template <>
void Slab<float>::Begin(int64_t) {}
template <>
void Slab<float>::FirstPass(int64_t tile) {
  ForEachBlock(tile, CoverBlock);
}
template <>
void Slab<float>::MergeTiles(Range channels) {
  elapsed.sums += (tiles_ - pool_) * channels.size();
}
template <>
void Slab<float>::BetweenPasses() {
  // A slab of one tile is never shared, so this runs beside other threads' passes.
  if (plan_.wave) elapsed.sums += pool_ * width_;
}
template <>
void Slab<float>::SecondPass(int64_t tile) {
  ForEachBlock(tile, CoverBlock);
}
template <>
void Merge(const float*, int64_t count, int64_t, Range channels, float*) {
  elapsed.sums += count * channels.size();
}
template <>
void Merge(const double*, int64_t count, int64_t, Range channels, float*) {
  elapsed.sums += count * channels.size();
}

// Whichever thread is free takes the next iteration, and all wait for the last.
void Workers::Share(int64_t count, bool, const std::function<void(int64_t)>& body) const {
  std::vector<Work> threads(threads_, elapsed);
  auto earlier = [](Work a, Work b) { return a.elements + a.sums < b.elements + b.sums; };
  for (int64_t i = 0; i < count; ++i) {
    Work& thread = *std::min_element(threads.begin(), threads.end(), earlier);
    elapsed = thread;
    body(i);
    thread = elapsed;
  }
  elapsed = *std::max_element(threads.begin(), threads.end(), earlier);
}

}  // namespace jaxnorm::cpu

// After the specializations above, which they must see.
#include "xla_ffi/cpu/plan.cc"
#include "xla_ffi/cpu/rows/run.cc"
#include "xla_ffi/cpu/run.cc"

int main() {
  using namespace jaxnorm;
  int64_t threads, backward, rows;
  Shape s;
  while (std::cin >> threads >> backward >> rows >> s.samples >> s.outer >> s.channels >> s.inner >>
         s.pool >> s.group) {
    Call call{backward ? Op::kBackward : Op::kForward, s, Type::kF32, Activation::kNone, 0, 0};
    std::vector<float> gradient(s.channels);
    if (backward) call.dscale = call.dbias = gradient.data(), call.grad_span = s.samples;
    const cpu::Workers workers(threads, nullptr);
    cpu::elapsed = {}, cpu::covered = 0;
    if (rows) {
      cpu::RunRows(call, cpu::CoverRows, workers);
    } else {
      cpu::RunTasks(call, cpu::Plan(call, threads), cpu::Passes<float>{}, workers);
    }
    std::cout << cpu::covered << ' ' << cpu::elapsed.elements << ' ' << cpu::elapsed.sums << '\n';
  }
}
