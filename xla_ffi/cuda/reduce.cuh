// Sums and merges across a block, a cluster or the workspace, always in a fixed order.
#pragma once

#include <cooperative_groups.h>

#include "xla_ffi/cuda/memory.cuh"

namespace jaxnorm::cuda {

inline constexpr unsigned kWholeWarp = 0xffffffffu;

// Within 2 ulp for the divisors that the kernels have, at a fraction of a division's cost.
JAXNORM_DEVICE float FastDivide(float a, float b) { return __fdividef(a, b); }
JAXNORM_DEVICE double FastDivide(double a, double b) { return a / b; }

// Adds to the mean; what the pivot cannot hold goes to the offset.
template <typename T>
JAXNORM_DEVICE Moments<T> Shifted(Moments<T> moments, T shift) {
  const T pivot = moments.pivot + shift;
  const T taken = pivot - moments.pivot;
  const T lost = (moments.pivot - (pivot - taken)) + (shift - taken);
  return {moments.count, pivot, moments.offset + lost, moments.squares};
}

template <typename T>
JAXNORM_DEVICE GradSums<T> Combine(GradSums<T> a, GradSums<T> b) {
  return {a.sum + b.sum, a.dot + b.dot};
}

// Of several sets' pivots. Held between the least and the most, their mean is exact for a constant.
template <typename T>
struct alignas(16) Survey {
  T count = 0, sum = 0, least = INFINITY, most = -INFINITY;
};

template <typename T>
JAXNORM_DEVICE Survey<T> Combine(Survey<T> a, Survey<T> b) {
  return {a.count + b.count, a.sum + b.sum, fmin(a.least, b.least), fmax(a.most, b.most)};
}

JAXNORM_DEVICE float Combine(float a, float b) { return a + b; }
JAXNORM_DEVICE double Combine(double a, double b) { return a + b; }

template <typename Value>
JAXNORM_DEVICE Value ShuffleXor(Value value, int distance) {
  constexpr int kWords = sizeof(Value) / 4;
  auto words = BitCast<Array<uint32_t, kWords>>(value);
#pragma unroll
  for (int i = 0; i < kWords; ++i) words[i] = __shfl_xor_sync(kWholeWarp, words[i], distance);
  return BitCast<Value>(words);
}

// Sums over each aligned run of lanes, whose length is `lanes` rounded up to a power of two. All
// of a run get the same bits.
template <typename Value>
JAXNORM_DEVICE Value AcrossLanes(Value value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= lanes) break;
    value = Combine(value, ShuffleXor(value, distance));
  }
  return value;
}

// The moments of several sets together, from the sums of their deviations from `pivot` and of
// their squares. The division is exact for a constant.
template <typename T>
JAXNORM_DEVICE Moments<T> MomentsAbout(T count, T pivot, GradSums<T> sums) {
  const T offset = sums.sum / Max(count, T(1));
  return {count, pivot, offset, CheckedVariance(sums.dot - sums.sum * offset)};
}

template <typename T>
struct Statistic {
  T count, mean, mean_error, var;
};

// Merged counts round above 2^24, so the caller gives the exact one where it is known.
template <typename T>
JAXNORM_DEVICE Statistic<T> StatisticOf(const Moments<T>& moments, T count) {
  if (moments.count == 0) return {};
  const T mean = moments.pivot + moments.offset;
  return {count, mean, (moments.pivot - mean) + moments.offset,
          CheckedVariance(moments.squares / count)};
}

// sum(terms) gives the total of terms(Moments) over the sets. The first one finds a pivot, about
// which nothing cancels; merging the sets in pairs would take thrice the instructions.
template <typename T, typename Sum>
JAXNORM_DEVICE Moments<T> Pool(Sum sum) {
  const Survey<T> rough = sum([](const Moments<T>& set) {
    const bool filled = set.count > 0;
    return Survey<T>{set.count, set.count * set.pivot, filled ? set.pivot : Survey<T>{}.least,
                     filled ? set.pivot : Survey<T>{}.most};
  });
  const T mean = Min(Max(FastDivide(rough.sum, rough.count), rough.least), rough.most);
  const T pivot = rough.count > 0 ? mean : T(0);
  return MomentsAbout(rough.count, pivot, sum([&](const Moments<T>& set) {
                        const T gap = (set.pivot - pivot) + set.offset, weighted = set.count * gap;
                        return GradSums<T>{weighted, set.squares + weighted * gap};
                      }));
}

// Entries of a table in shared memory that a thread loads at once.
inline constexpr int kTableLoads = 4;

JAXNORM_DEVICE int FloorLog2(int value) { return 31 - __clz(value); }

// The threads that add up one result's members. Their number is a power of two.
template <int kLoadsInFlight>
class Team {
 public:
  JAXNORM_DEVICE Team(int results, int members, int warps_region)
      : members_(members), warps_region_(warps_region) {
    // A further shuffle costs as much as a few members.
    const int useful = FloorLog2(Max((members - 1) / kLoadsInFlight, 1)) + (members > 1);
    shift = Min(useful, Max(FloorLog2(blockDim.x) - FloorLog2(2 * results - 1), 0));
    rank = threadIdx.x & ((1 << shift) - 1);
  }

  JAXNORM_DEVICE bool SpansWarps() const { return 1 << shift > kWarp; }

  // Of get(member) for each, or of none if there is no result. All of the team get the total.
  template <typename Get>
  JAXNORM_DEVICE auto Sum(bool has_result, Get get) {
    using Value = decltype(get(0));
    const int size = 1 << shift, members = has_result ? members_ : 0;
    Value total{};
    int member = rank;
#pragma unroll 1
    for (; member + (kLoadsInFlight - 1) * size < members; member += kLoadsInFlight * size) {
      LoadTogether<kLoadsInFlight>([&](int i) { return get(member + i * size); },
                                   [&](int, const Value& more) { total = Combine(total, more); });
    }
#pragma unroll 1
    for (; kLoadsInFlight > 1 && member < members; member += size) {
      total = Combine(total, get(member));
    }
    total = AcrossLanes(total, size);
    if (!SpansWarps()) return total;
    // Each sum has a table of its own, so one barrier is enough.
    Value* table = Shared<Value>(warps_region_);
    warps_region_ += blockDim.x / kWarp * sizeof(Value);
    if (threadIdx.x % kWarp == 0) table[threadIdx.x / kWarp] = total;
    __syncthreads();
    const int warps = size / kWarp;
    const int own = (threadIdx.x - rank) / kWarp + (threadIdx.x & (warps - 1));
    return AcrossLanes(has_result ? table[own] : Value{}, warps);
  }

  int shift, rank;

 private:
  const int members_;
  int warps_region_;
};

template <typename Value>
inline constexpr bool kIsMoments = false;
template <typename T>
inline constexpr bool kIsMoments<Moments<T>> = true;

// For each result, combines get(result, member) over its members and calls put(result, total).
// Every thread of the block must call it. It ends with a barrier.
template <typename Value, int kLoadsInFlight = 1, typename Get, typename Put>
JAXNORM_DEVICE void Reduce(int results, int members, int warps_region, Get get, Put put) {
#ifdef __CUDA_ARCH__
  // Hoisted out of the backward's rounds, the team would spill float64's registers.
  if constexpr (std::is_same_v<Value, GradSums<double>> || std::is_same_v<Value, double>) {
    asm volatile("" : "+r"(results));
  }
#endif
  Team<kLoadsInFlight> team(results, members, warps_region);
  // Whole warps with no result skip it, unless there is a barrier inside. Then the loop runs once.
  const int lead = team.SpansWarps() ? 0 : (threadIdx.x / kWarp * kWarp) >> team.shift;
#pragma unroll 1
  for (int first = 0; first + lead < results; first += blockDim.x >> team.shift) {
    const int result = first + (threadIdx.x >> team.shift);
    auto sum = [&](auto terms) {
      return team.Sum(result < results, [&](int member) { return terms(get(result, member)); });
    };
    Value total;
    if constexpr (kIsMoments<Value>) {
      total = Pool<decltype(total.count)>(sum);
    } else {
      total = sum([](const Value& value) { return value; });
    }
    if (team.rank == 0 && result < results) put(result, total);
  }
  __syncthreads();
}

// The totals over the cluster of each block's statistics. All blocks get the same bits.
template <typename Value>
JAXNORM_DEVICE const Value* ClusterTotals(const Work& work) {
  Value* own = Shared<Value>(work.shared.statistics);
  if (work.tiling.cluster == 1) return own;
  Value* totals = Shared<Value>(work.shared.totals);
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
  __trap();  // the launcher gives no cluster to code built for these
#else
  const auto cluster = cooperative_groups::this_cluster();
  cluster.sync();  // every block has written its own
  Reduce<Value>(
      work.tiling.statistics, work.tiling.cluster, work.shared.warps,
      [&](int statistic, int rank) { return cluster.map_shared_rank(own, rank)[statistic]; },
      [&](int statistic, Value total) { totals[statistic] = total; });
  cluster.sync();  // no block may exit while another reads its memory
#endif
  return totals;
}

// The body of a merge kernel: calls put(index, total) for this block's results.
template <typename Value, typename Put>
JAXNORM_DEVICE void MergeParts(const Merge& merge, Put put) {
  const int64_t first = int64_t{blockIdx.x} * merge.per_block;
  if (first >= merge.results) return;
  Reduce<Value, kPartsPerMergeThread>(
      Min<int64_t>(merge.per_block, merge.results - first), merge.part_count, 0,
      [&](int result, int part) {
        return Read<Value>(merge.parts, part * merge.results + first + result);
      },
      [&](int result, Value total) { put(first + result, total); });
}

}  // namespace jaxnorm::cuda
