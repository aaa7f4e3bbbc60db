// The schedule is as unkind as CUDA allows: threads and blocks start in a seeded random order, and
// each runs on until it must wait. So a missing barrier lets a thread read poison or stale data.
#include "tests/emulator/grid.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <string_view>

#include "tests/emulator/fiber.h"
#include "tests/emulator/intrinsics.h"
#include "tests/emulator/settings.h"

namespace emulator {

__thread Registers* current;

namespace {

constexpr unsigned kWarp = 32;

struct Thread;

struct Barrier {
  std::vector<Thread*> waiting;
  Site site;
};

struct Warp {
  Barrier barrier;
  uint32_t offered[2][kWarp];  // two sets, as a lane may reach the next shuffle before others read
};

struct Block {
  std::vector<unsigned char> shared;  // of the exact size, for AddressSanitizer
  std::vector<Warp> warps;
  Barrier barrier;
  unsigned running;
};

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
  int batch;
};

void RunThreads();

struct Thread : Registers {
  Fiber fiber{RunThreads};
  Block* block;
  std::vector<Copy> copies;
  int batches;
  unsigned shuffles;
};

// The cluster that this host thread is running.
struct Machine {
  const Grid* grid;
  Outcome outcome;
  std::minstd_rand random;
  std::vector<Block> blocks;
  Barrier barrier;
  std::vector<std::unique_ptr<Thread>> threads;  // kept from launch to launch
  std::vector<Thread*> ready;
};

thread_local Machine host_machine;
__thread Machine* machine;  // the same, without a check for initialization at each use

Thread& Self() { return *static_cast<Thread*>(current); }

std::string Show(Site site) {
  const std::string file = site.file;
  return file.substr(file.rfind("cuda/") + 5) + ":" + std::to_string(site.line);
}

// Whether a test has asked for the call at this place to go wrong.
bool Planted(Site site) {
  return site.line == settings.planted_line &&
         Show(site) == settings.planted_file + (":" + std::to_string(site.line));
}

// Ends the launch: the thread is never resumed.
void Fault(std::string_view rule, const Site* site = nullptr) {
  machine->outcome.fault = std::string(rule) + (site ? " at " + Show(*site) : "");
  Self().fiber.Suspend();
}

void Wait(Barrier& barrier, unsigned expected, Site site) {
  if (barrier.waiting.empty()) barrier.site = site;
  if (site.line != barrier.site.line) Fault("threads wait in different places", &site);
  barrier.waiting.push_back(&Self());
  if (barrier.waiting.size() == expected) {
    std::shuffle(barrier.waiting.begin(), barrier.waiting.end(), machine->random);
    // Grouped by block, so that one block can run ahead of the rest of its cluster, and exit.
    if (&barrier == &machine->barrier) {
      const bool upward = machine->random() % 2;
      std::stable_sort(barrier.waiting.begin(), barrier.waiting.end(), [&](Thread* a, Thread* b) {
        return upward ? a->block < b->block : a->block > b->block;
      });
    }
    machine->ready.insert(machine->ready.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier.waiting.clear();
  }
  Self().fiber.Suspend();
}

void RunThreads() {
  for (;;) {
    machine->grid->kernel();
    if (!Self().copies.empty()) Fault("a thread exited with copies in flight");
    --Self().block->running;
    Self().fiber.Suspend();
  }
}

void StartBlock(Block& block, uint3 index, size_t first_thread) {
  const Grid& grid = *machine->grid;
  block.shared.assign(grid.shared_bytes, kPoison);
  block.warps.resize((grid.threads + kWarp - 1) / kWarp);
  block.running = grid.threads;
  for (unsigned i = 0; i < grid.threads; ++i) {
    Thread& thread = *machine->threads[first_thread + i];
    static_cast<Registers&>(thread) = {
        {i, 0, 0}, index, dim3(grid.threads), grid.blocks, block.shared.data()};
    thread.block = &block;
    thread.batches = thread.shuffles = 0;
    machine->ready.push_back(&thread);
  }
}

void RunCluster(uint64_t first_block) {
  const Grid& grid = *machine->grid;
  for (unsigned rank = 0; rank < grid.cluster; ++rank) {
    const uint64_t block = first_block + rank;
    const uint3 index{unsigned(block % grid.blocks.x), unsigned(block / grid.blocks.x), 0};
    StartBlock(machine->blocks[rank], index, rank * grid.threads);
  }
  std::shuffle(machine->ready.begin(), machine->ready.end(), machine->random);
  while (!machine->ready.empty() && machine->outcome.fault.empty()) {
    current = machine->ready.back();
    machine->ready.pop_back();
    Self().fiber.Resume();
  }
  for (const Block& block : machine->blocks) {
    if (block.running > 0 && machine->outcome.fault.empty()) {
      machine->outcome.fault = "some threads wait at a barrier or shuffle that others never reach";
    }
  }
}

bool IsAligned(const void* address, size_t bytes) {
  return (reinterpret_cast<uintptr_t>(address) & (std::min<size_t>(bytes, 16) - 1)) == 0;
}

Range SharedRange() { return {Self().shared, machine->grid->shared_bytes}; }

}  // namespace

void SyncBlock(Site site) {
  if (!Planted(site)) Wait(Self().block->barrier, machine->grid->threads, site);
}

void SyncCluster(Site site) {
  const Grid& grid = *machine->grid;
  if (!Planted(site)) Wait(machine->barrier, grid.threads * grid.cluster, site);
}

uint32_t ShuffleXor(unsigned mask, uint32_t value, int distance, Site site) {
  if (Planted(site)) mask >>= 1;
  Thread& self = Self();
  const unsigned lane = self.thread_index.x % kWarp, source = lane ^ distance;
  if (source >= kWarp || !(mask >> lane & 1) || !(mask >> source & 1)) {
    Fault("a shuffle's mask leaves out a lane that takes part", &site);
  }
  Warp& warp = self.block->warps[self.thread_index.x / kWarp];
  uint32_t* offered = warp.offered[self.shuffles++ % 2];
  offered[lane] = value;
  Wait(warp.barrier, __builtin_popcount(mask), site);
  return offered[source];
}

void* MapShared(void* address, int rank) {
  if (rank < 0 || rank >= int(machine->grid->cluster) || !SharedRange().Holds(address, 1)) {
    Fault("a mapped address is outside the cluster's shared memory");
  }
  Block& other = machine->blocks[rank];
  if (other.running == 0) Fault("a thread reads the shared memory of a block that has exited");
  return other.shared.data() + (static_cast<unsigned char*>(address) - Self().shared);
}

void StartCopy(void* shared, const void* global, size_t bytes, Site site) {
  if (Planted(site)) return;
  if (settings.architecture < 80) Fault("this device has no asynchronous copies", &site);
  if ((bytes != 4 && bytes != 8 && bytes != 16) || !IsAligned(shared, bytes) ||
      !SharedRange().Holds(shared, bytes)) {
    Fault("an asynchronous copy has a bad size or destination", &site);
  }
  std::memset(shared, kPoison, bytes);
  Self().copies.push_back({shared, global, bytes, Self().batches});
}

void CommitCopies() { ++Self().batches; }

void WaitForCopies(int batches_left, Site site) {
  if (Planted(site)) ++batches_left;
  std::vector<Copy>& copies = Self().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->batch < Self().batches - batches_left; ++copy) {
    std::memcpy(copy->to, copy->from, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

void AccessGlobal(const void* address, size_t bytes) {
  machine->outcome.global_bytes += bytes;
  if (!IsAligned(address, bytes)) Fault("a global access is misaligned");
  for (const Range& array : machine->grid->stream->arrays) {
    if (array.Holds(address, bytes)) return;
  }
  Fault("a global access is outside the call's arrays");
}

Outcome Run(const Grid& grid) {
  machine = &host_machine;
  machine->grid = &grid;
  machine->outcome = {};
  machine->random.seed(settings.seed + 1);
  machine->blocks = std::vector<Block>(grid.cluster);
  while (machine->threads.size() < grid.threads * grid.cluster) {
    machine->threads.push_back(std::make_unique<Thread>());
  }

  const uint64_t clusters = uint64_t{grid.blocks.x} * grid.blocks.y / grid.cluster;
  const uint64_t edge = settings.edge_blocks;
  std::vector<uint64_t> order(edge > 0 ? std::min(clusters, 2 * edge) : clusters);
  std::iota(order.begin(), order.end(), 0);
  for (uint64_t i = edge; i < order.size(); ++i) order[i] += clusters - order.size();
  std::shuffle(order.begin(), order.end(), machine->random);
  for (uint64_t cluster : order) {
    RunCluster(cluster * grid.cluster);
    if (machine->outcome.fault.empty()) continue;
    const Outcome outcome = machine->outcome;
    *machine = {};  // its fibers are stuck inside the kernel
    return outcome;
  }
  return machine->outcome;
}

}  // namespace emulator
