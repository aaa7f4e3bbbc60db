// One thread's share of a call on rows.
#pragma once

#include <cstdint>

#include "xla_ffi/cpu/passes.h"

namespace jaxnorm::cpu {

// Whole spans of samples, or a part of one. See RowSpan in call.h.
struct RowTask {
  int64_t begin, end;
  void *dscale, *dbias;  // a row of sums for each of those spans; null where not wanted
  Stores stores;
  // All of them; or a part of a sample's one row, whose statistics and sums are then that part's.
  int64_t first_channel, channels;
};

// May throw std::bad_alloc.
using RowKernel = void (*)(const Call&, const RowTask&);

// Each is task.cc, built with other flags.
extern const RowKernel kBaselineRows, kAvx2Rows, kAvx512Rows;

}  // namespace jaxnorm::cpu
