// What the planner knows of a GPU.
#pragma once

#include "xla_ffi/call.h"

namespace jaxnorm::cuda {

inline constexpr int kOldestArchitecture = 75;

JAXNORM_INLINE constexpr bool HasAsyncCopies(int architecture) { return architecture >= 80; }

struct Device {
  int architecture;  // the compute capability, such as 90
  int sms;
  int shared_per_block;  // after opting in
  int shared_per_sm;
  bool clusters;

  // What the driver keeps of an SM's shared memory for each block.
  constexpr int ReservedSharedBytes() const { return architecture >= 80 ? 1 << 10 : 0; }

  // How many such blocks an SM holds at once.
  constexpr int ResidentBlocks(int threads, int registers, int shared_bytes) const {
    const bool is_small = shared_per_sm <= 100 << 10;
    const int most_threads = architecture < 80 ? 1024 : is_small ? 1536 : 2048;
    // Each of an SM's four schedulers has 512 registers for each lane.
    const int by_registers = 4 * (512 / registers) * 32 / threads;
    const int by_memory = shared_per_sm / (RoundUp(shared_bytes, 256) + ReservedSharedBytes());
    return Smaller(Smaller(by_registers, by_memory), Smaller(most_threads / threads, 16));
  }

  // A cluster must lie within one GPC, a group of 16 to 18 SMs or fewer, whose last few SMs then
  // stay idle. The groups differ from card to card of one model, but the plans must not, so this
  // takes 120 of an H100's 132 SMs. On one H100, clusters of 4 that needed 128 took as long as two
  // waves would.
  constexpr int SmsFor(int cluster) const { return sms - (cluster > 2 ? sms / 11 : 0); }
};

// A card by its published limits, for planning with no driver to ask. An architecture that is not
// listed gets the least that any since sm_80 has.
constexpr Device PublishedDevice(int architecture, int sms) {
  constexpr int kSharedKilobytes[][2] = {{75, 64},   {80, 164},  {87, 164},  {90, 228},
                                         {100, 228}, {101, 228}, {103, 228}, {110, 228}};
  Device device{architecture, sms, 0, 100 << 10, architecture >= 90};
  for (const auto& row : kSharedKilobytes) {
    if (row[0] == architecture) device.shared_per_sm = row[1] << 10;
  }
  device.shared_per_block = device.shared_per_sm - device.ReservedSharedBytes();
  return device;
}

}  // namespace jaxnorm::cuda
