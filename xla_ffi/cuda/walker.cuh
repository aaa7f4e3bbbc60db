// A thread's walk through its tile.
//
// Vectors reach a thread by asynchronous copies into slots of shared memory that it alone uses,
// so loads in flight cost no registers and need no barrier. A streaming kernel reuses a few
// slots; an on-chip kernel has one for each step, and walks them twice. What cannot be copied
// asynchronously comes through registers, several steps at a time.
#pragma once

#include "xla_ffi/cuda/device.h"
#include "xla_ffi/cuda/memory.cuh"

namespace jaxnorm::cuda {

// What a step does besides normalizing.
struct Options {
  Activation activation;
  bool residual, signs, dresidual, dy_addend;
};

struct Step {
  int index;
  bool inside;  // if not, the thread has no vector at this step
  int64_t offset;
  Options options;
};

// Which steps a thread visits. A visit that shuffles needs the whole warp at each one.
enum class Steps { kOwn, kAll };

template <typename F, Op kKernel>
class Walker {
  using T = typename F::Element;
  static constexpr int V = F::kLanes;

 public:
  using Value = Real<T>;
  using Values = Array<Value, V>;
  static constexpr int kLanes = V;
  static constexpr bool kPlain = F::kPlain;
  static constexpr bool kStreams = !IsOnChip(kKernel);
  static constexpr unsigned kAllLanes = (1u << V) - 1;

  const Work& work;
  const Tile tile;
  const Seat seat;

  // Starts the first loads, so that they overlap whatever the kernel does before Walk().
  JAXNORM_DEVICE Walker(const Work& work, int round = 0)
      : work(work),
        tile(TileOf(work.tiling, kSecondPass ? gridDim.x - 1 - blockIdx.x : blockIdx.x, round)),
        seat(SeatOf(work.call.shape, work.tiling, tile, threadIdx.x)) {
    if constexpr (kKernel == Op::kBackward) {
      if (work.call.dy_addend) KeepSummedDy();
    }
    Rewind();
  }

  JAXNORM_DEVICE void Rewind() {
    ahead_ = signs_ahead_ = seat.start;
    if (!CopiesAsync()) return;
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) StartFetching(step, CallOptions());
  }

  // Calls visit(Step) for each step, once its vectors have arrived.
  template <Steps kSteps = Steps::kOwn, typename Visit>
  JAXNORM_DEVICE void Walk(Visit visit) {
    WalkAgain<kSteps>([&](const Step& step) {
      if (CopiesAsync()) {
        StartFetching(step.index + kAhead, step.options);
      } else if (step.inside && step.index % kBatchSteps == 0) {
        FetchFrom(step.index, step.options);
      }
      if (kBackward && step.options.signs && step.index % kBatchSteps == 0)
        FetchSignsFrom(step.index);
      if (CopiesAsync()) __pipeline_wait_prior(kAhead);
      visit(step);
    });
  }

  // The same over vectors that are still on chip.
  template <Steps kSteps = Steps::kOwn, typename Visit>
  JAXNORM_DEVICE void WalkAgain(Visit visit) const {
    auto loop = [&](Options options) {
      const int steps = kSteps == Steps::kAll ? work.tiling.steps : seat.steps;
      Cursor here = seat.start;
#pragma unroll 1
      for (int index = 0; index < steps; ++index) {
        visit(Step{index, index < seat.steps, TakeOffset(here), options});
      }
    };
    Options options = CallOptions();
    if constexpr (kKernel == Op::kBackwardReduce && kPlain) {
      // A loop of its own, or every other call would pay for testing it.
      if (options.dy_addend) return loop({Activation::kRelu, false, true, true, true});
      options.dy_addend = false;
    }
    if constexpr (kHasSiluLoop) {
      if (options.activation == Activation::kSilu && !options.residual && !options.dresidual) {
        return loop({Activation::kSilu, false, false, false, false});
      }
    }
    loop(options);
  }

  JAXNORM_DEVICE bool HasMask() const { return !kPlain && work.call.mask; }

  JAXNORM_DEVICE Values X(const Step& step) const {
    return Fetched<T, V>(false, work.shared.x, Slot(step.index));
  }
  JAXNORM_DEVICE Values Dy(const Step& step) const {
    return Fetched<T, V>(YIsF32(), work.shared.dy, Slot(step.index));
  }
  JAXNORM_DEVICE Values Residual(const Step& step) const {
    return Fetched<T, V>(ResidualIsF32(), work.shared.residual, Slot(step.index));
  }
  // Of dy and the addend in that region's slots, unrounded.
  JAXNORM_DEVICE Values SummedDy(int addend_region, int step) const {
    Values sum = Fetched<T, V>(false, work.shared.dy, Slot(step));
    const Values addend = Fetched<T, V>(false, addend_region, Slot(step));
#pragma unroll
    for (int k = 0; k < V; ++k) sum[k] += addend[k];
    return sum;
  }
  JAXNORM_DEVICE void ReplaceDy(int step, const Values& dy) const {
    Keep<T>(work.shared.dy, Slot(step), dy);
  }
  // Bit k is lane k's.
  JAXNORM_DEVICE unsigned Signs(const Step& step) const { return *SignsIn(Slot(step.index)); }

  JAXNORM_DEVICE void StoreY(const Step& step, const Values& y) const {
    Store<T>(work.call.y, YIsF32(), step.offset, y);
  }
  JAXNORM_DEVICE void StoreDx(const Step& step, const Values& dx) const {
    Store<T>(work.call.dx, false, step.offset, dx);
  }
  JAXNORM_DEVICE void StoreDresidual(const Step& step, const Values& dresidual) const {
    Store<T>(work.call.dresidual, ResidualIsF32(), step.offset, dresidual);
  }

  // Bit k says whether lane k counts in the statistics.
  JAXNORM_DEVICE unsigned Unmasked(const Step& step) const {
    if (!HasMask()) return kAllLanes;
    const Tiling& tiling = work.tiling;
    const int positions = tiling.layout.fold * tiling.piece;
    const uint8_t* unit = work.call.mask + seat.position + step.index * tiling.height * positions;
    if (V == 1 || positions == 1) return Read<uint8_t>(unit, seat.first.position) ? kAllLanes : 0;
    unsigned bits = 0;
    ForEachLane([&](int k, const Lane& lane) {
      bits |= unsigned{Read<uint8_t>(unit, lane.position) != 0} << k;
    });
    return bits;
  }

  template <typename Visit>
  JAXNORM_DEVICE void ForEachLane(Visit visit) const {
    Lane lane = seat.first;
#pragma unroll
    for (int k = 0; k < V; ++k) {
      visit(k, lane);
      if (kPlain) {
        lane.channel += !work.tiling.layout.runs;
        lane.position += work.tiling.layout.runs;
      } else {
        lane.Next(work.tiling);
      }
    }
  }

  JAXNORM_DEVICE int CellIndex(const Lane& lane) const {
    return seat.sample * work.tiling.channels.tile + lane.channel;
  }

  // Calls use(table) once the table of lanes is filled, with each cell's entries side by side, or
  // each statistic's. `use` must end with a barrier. Meanwhile, what a kernel on chip has in the
  // slots that the table borrows waits in registers.
  template <typename Entry, typename Use>
  JAXNORM_DEVICE void Tabulate(const Array<Entry, V>& entries, bool by_statistics, Use use) const {
    const Tiling& tiling = work.tiling;
    constexpr int kChunks = kStreams || V == 1 ? 0 : (V * sizeof(Entry) + 15) / kVectorBytes;
    Array<uint4, Max(kChunks, 1)> kept;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) kept[i] = Shared<uint4>(0)[i * blockDim.x + threadIdx.x];
    if (kStreams || V > 1) __syncthreads();

    const int per_cell = tiling.LanesPerCell();
    const bool by_channels = by_statistics && tiling.pools;
    const int channel_stride = by_channels ? tiling.samples.tile * per_cell : per_cell;
    Entry* table = Shared<Entry>(work.shared.lanes);
    Entry* own =
        table + seat.sample * (by_channels ? 1 : tiling.channels.tile) * per_cell + seat.slot;
    if (seat.has_cells && kPlain) {
      own += seat.first.channel * channel_stride + seat.first.position * tiling.height;
      const int stride = tiling.layout.runs ? tiling.height : channel_stride;
#pragma unroll
      for (int k = 0; k < V; ++k) own[k * stride] = entries[k];
    } else if (seat.has_cells) {
      ForEachLane([&](int k, const Lane& lane) {
        own[lane.channel * channel_stride + lane.position * tiling.height] = entries[k];
      });
    }
    __syncthreads();
    use(static_cast<const Entry*>(table));
#pragma unroll
    for (int i = 0; i < kChunks; ++i) Shared<uint4>(0)[i * blockDim.x + threadIdx.x] = kept[i];
  }

  // Shares the cells that lie in x among the block's threads; calls visit(index, Cell).
  template <typename Visit>
  JAXNORM_DEVICE void ForEachCell(Visit visit) const {
#pragma unroll 1
    for (int index = threadIdx.x; index < work.tiling.Cells(); index += blockDim.x) {
      const Cell cell = CellOf(work.tiling, tile, index);
      if (cell.exists) visit(index, cell);
    }
  }

  // Where a statistic of the tile lies in the call's arrays; negative if nowhere.
  JAXNORM_DEVICE int64_t GlobalStatistic(int statistic) const {
    const Cell cell = CellOf(work.tiling, tile, statistic * work.tiling.group);
    return cell.exists ? StatisticIndex(work.call.shape, cell) : -1;
  }

 private:
  static constexpr int kAhead = PipelineDepth(kKernel) - 1;
  static constexpr bool kBackward =
      kKernel == Op::kBackward || kKernel == Op::kBackwardReduce || kKernel == Op::kBackwardApply;
  // A second pass takes the blocks in reverse, to start with what the first left in L2.
  static constexpr bool kSecondPass = kKernel == Op::kApply || kKernel == Op::kBackwardApply;
  // These take SiLU's slope twice for six bytes moved, and have no instructions to spare for
  // testing the options. So SiLU alone gets a copy of the loop in which they are constants.
  static constexpr bool kHasSiluLoop = kKernel == Op::kBackward && kPlain && sizeof(T) == 2;

  JAXNORM_DEVICE Options CallOptions() const {
    const Call& call = work.call;
    return {call.activation,
            kKernel != Op::kMoments && work.shared.residual != SharedLayout::kAbsent,
            kBackward ? work.shared.signs != SharedLayout::kAbsent : call.signs != nullptr,
            call.dresidual != nullptr,
            (kKernel == Op::kBackward || kKernel == Op::kBackwardReduce) && call.dy_addend};
  }

  JAXNORM_DEVICE bool YIsF32() const { return !kPlain && work.call.y_type == Type::kF32; }
  JAXNORM_DEVICE bool ResidualIsF32() const {
    return !kPlain && work.call.residual_type == Type::kF32;
  }

  // Before sm_80 such a copy compiles to a load that the thread waits for. None moves two bytes.
  static JAXNORM_DEVICE bool CopiesAsync() {
    return sizeof(T) * V >= 4 && HasAsyncCopies(JAXNORM_ARCHITECTURE);
  }

  static JAXNORM_DEVICE int Slot(int step) {
    return IsOnChip(kKernel) ? step : step & (RingSlots(kKernel, CopiesAsync()) - 1);
  }

  JAXNORM_DEVICE uint8_t* SignsIn(int slot) const {
    return Shared<uint8_t>(work.shared.signs) + (slot * blockDim.x + threadIdx.x);
  }

  // Calls visit(array, whether it is float32, its region of slots) for each that the kernel reads.
  template <typename Visit>
  JAXNORM_DEVICE void ForEachOperand(Options options, Visit visit) const {
    const Call& call = work.call;
    visit(call.x, false, work.shared.x);
    if (kBackward && (kStreams || !options.dy_addend)) visit(call.dy, YIsF32(), work.shared.dy);
    if (kStreams && options.dy_addend) visit(call.dy_addend, false, work.shared.dy_addend);
    if (options.residual) visit(call.residual, ResidualIsF32(), work.shared.residual);
  }

  JAXNORM_DEVICE int64_t TakeOffset(Cursor& cursor) const {
    const int64_t offset = cursor.offset;
    cursor = work.stride.After(cursor);
    return offset;
  }

  // The steps from `first` on. Those beyond the thread's last step repeat the first.
  JAXNORM_DEVICE auto TakeBatch(Cursor& cursor, int first) const {
    Array<Transfer, kBatchSteps> batch;
#pragma unroll
    for (int i = 0; i < kBatchSteps; ++i) {
      const Transfer next{TakeOffset(cursor), Slot(first) + i};
      batch[i] = i == 0 || first + i < seat.steps ? next : batch[0];
    }
    return batch;
  }

  JAXNORM_DEVICE void StartFetching(int step, Options options) {
    if (step < seat.steps) {
      const int64_t offset = TakeOffset(ahead_);
      ForEachOperand(options, [&](const void* array, bool is_f32, int region) {
        Fetch<T, V>(array, is_f32, offset, region, Slot(step));
      });
    }
    __pipeline_commit();
  }

  JAXNORM_DEVICE void FetchFrom(int step, Options options) {
    const auto batch = TakeBatch(ahead_, step);
    ForEachOperand(options, [&](const void* array, bool is_f32, int region) {
      FetchBatch<T, V>(array, is_f32, batch, region);
    });
  }

  // Fills dy's slots with dy + dy_addend. The addend borrows x's slots before x arrives, so that a
  // slab fits on chip with it whenever it does without.
  JAXNORM_DEVICE void KeepSummedDy() const {
    const Call& call = work.call;
    Cursor cursor = seat.start;
#pragma unroll 1
    for (int step = 0; step < seat.steps; step += CopiesAsync() ? 1 : kBatchSteps) {
      if (CopiesAsync()) {
        const int64_t offset = TakeOffset(cursor);
        Fetch<T, V>(call.dy, false, offset, work.shared.dy, step);
        Fetch<T, V>(call.dy_addend, false, offset, work.shared.x, step);
      } else {
        const auto batch = TakeBatch(cursor, step);
        FetchBatch<T, V>(call.dy, false, batch, work.shared.dy);
        FetchBatch<T, V>(call.dy_addend, false, batch, work.shared.x);
      }
    }
    if (CopiesAsync()) {
      __pipeline_commit();
      __pipeline_wait_prior(0);
    }
#pragma unroll 1
    for (int step = 0; step < seat.steps; ++step) ReplaceDy(step, SummedDy(work.shared.x, step));
  }

  // One wait serves several steps, whose vectors are in flight meanwhile.
  JAXNORM_DEVICE void FetchSignsFrom(int step) {
    const auto batch = TakeBatch(signs_ahead_, step);
    LoadTogether<kBatchSteps>(
        [&](int i) { return Read<uint8_t>(work.call.signs, batch[i].offset >> 3); },
        [&](int i, unsigned bits) {
          *SignsIn(batch[i].slot) = V < 8 ? bits >> (batch[i].offset & 7) : bits;
        });
  }

  Cursor ahead_, signs_ahead_;  // at the next step to fetch
};

}  // namespace jaxnorm::cuda
