// Runs a kernel on the calling host thread, with one fiber for each CUDA thread.
#pragma once

#include <vector_types.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace emulator {

// As any floating-point type, these bytes are NaN.
inline constexpr unsigned char kPoison = 0xff;

struct Range {
  const unsigned char* begin;
  size_t bytes;

  bool Holds(const void* address, size_t length) const {
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(begin);
    return offset < bytes && length <= bytes - offset;
  }
};

// What a cudaStream_t points to.
struct Stream {
  std::string* descriptions = nullptr;  // if set, launches are only described here
  std::vector<Range> arrays;            // all the global memory that there is
};

struct Grid {
  std::function<void()> kernel;
  dim3 blocks;
  unsigned threads, cluster;
  size_t shared_bytes;
  const Stream* stream;
};

struct Outcome {
  std::string fault;  // empty if the kernel broke no rule
  int64_t global_bytes = 0;
};

Outcome Run(const Grid& grid);

}  // namespace emulator
