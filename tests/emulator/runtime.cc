// The part of CUDA's runtime API that the launcher uses, with a real device's limits enforced.
#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <climits>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "tests/emulator/grid.h"
#include "tests/emulator/settings.h"
#include "xla_ffi/cuda/rows/kernels.h"
#include "xla_ffi/decode.h"

namespace emulator {

Settings settings;

namespace {

using namespace jaxnorm;
using namespace jaxnorm::cuda;

constexpr size_t kSharedBytesWithoutOptIn = 48 << 10;
constexpr unsigned kLargestPortableCluster = 8;
constexpr size_t kLogLength = 4096;

struct Kernel {
  std::string name;
  int vector_bytes;      // 0 for a merge
  unsigned max_threads;  // its launch bound
  Form form = Form::kScalar;
};

std::map<const void*, Kernel> FindKernels() {
  std::map<const void*, Kernel> kernels;
  auto add = [&](auto function, Kernel kernel) {
    kernels.emplace(reinterpret_cast<const void*>(function), kernel);  // forms can share one
  };
  for (auto [type, itemsize] :
       {std::pair{Type::kF32, 4}, {Type::kBF16, 2}, {Type::kF16, 2}, {Type::kF64, 8}}) {
    add(MergeMomentsKernel(type), {"merge_moments", 0, kMergeThreads});
    add(MergeSumsKernel(type), {"merge_sums", 0, kMergeThreads});
    for (Form form : {Form::kScalar, Form::kVector, Form::kPlain}) {
      const int bytes = form == Form::kScalar ? itemsize : kVectorBytes;
      add(RowForwardKernel(type, form), {"row_forward", bytes, kRowThreads, form});
      add(RowBackwardKernel(type, form),
          {"row_backward", bytes,
           unsigned(form == Form::kPlain ? kRegisterBackwardThreads : kRowThreads), form});
    }
    for (int i = 0; i < kOpCount; ++i) {
      const Op op = static_cast<Op>(i);
      const bool forward = op == Op::kForward || op == Op::kMoments || op == Op::kApply;
      const bool on_chip = op == Op::kForward || op == Op::kBackward;
      for (Form form : {Form::kScalar, Form::kVector, Form::kPlain}) {
        add((forward ? ForwardKernel : BackwardKernel)(op, type, form),
            {OpName(op), form == Form::kScalar ? itemsize : kVectorBytes,
             unsigned(on_chip ? kOnChipThreads : kStreamingThreads), form});
      }
    }
  }
  return kernels;
}

int ordinal;  // of the current device
std::atomic<int64_t> queries;

using KernelOnDevice = std::pair<int, const void*>;
std::mutex mutex;  // guards the next three
std::set<KernelOnDevice> loaded;
std::map<KernelOnDevice, size_t> opted_in;
std::deque<std::string> launch_log;

thread_local std::string last_fault;

unsigned ClusterSize(const cudaLaunchConfig_t& config) {
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    const cudaLaunchAttribute& attribute = config.attrs[i];
    if (attribute.id != cudaLaunchAttributeClusterDimension) continue;
    const auto& size = attribute.val.clusterDim;
    return size.y == 1 && size.z == 1 ? size.x : 0;
  }
  return 1;
}

cudaError_t CheckLimits(const cudaLaunchConfig_t& config, const void* function,
                        const Kernel& kernel) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.x == 0 || grid.x > INT_MAX || grid.y == 0 || grid.y > 65535 || grid.z != 1 ||
      block.x == 0 || block.x > kernel.max_threads || block.y != 1 || block.z != 1) {
    return cudaErrorInvalidConfiguration;
  }
  const unsigned cluster = ClusterSize(config);
  const bool has_clusters = settings.architecture >= 90 && settings.ptx >= 90;
  if (cluster == 0 || cluster > (has_clusters ? kLargestPortableCluster : 1) ||
      grid.x % cluster != 0) {
    return cudaErrorInvalidClusterSize;
  }
  const std::lock_guard lock(mutex);
  // A GPU would load the kernel now, which can hang beside a collective.
  if (!loaded.count({ordinal, function})) return cudaErrorInvalidDeviceFunction;
  const auto raised = opted_in.find({ordinal, function});
  const size_t limit = raised == opted_in.end() ? kSharedBytesWithoutOptIn : raised->second;
  return config.dynamicSmemBytes <= limit ? cudaSuccess : cudaErrorInvalidValue;
}

const Kernel& KernelAt(const void* function) {
  static const auto kernels = FindKernels();
  return kernels.at(function);
}

bool IsOnRows(const Kernel& kernel) { return kernel.name.find("row_") != std::string::npos; }

std::string Description(const Kernel& kernel, const cudaLaunchConfig_t& config,
                        const void* argument) {
  constexpr const char* kForms[] = {"scalar", "vector", "plain"};
  std::string line = kernel.name + " " + kForms[int(kernel.form)];
  for (size_t field : {size_t{config.gridDim.x}, size_t{config.blockDim.x},
                       size_t{ClusterSize(config)}, config.dynamicSmemBytes}) {
    line += " " + std::to_string(field);
  }
  line += " 0x";
  const size_t size = IsOnRows(kernel) ? sizeof(RowWork) : kernel.vector_bytes ? sizeof(Work) : 0;
  for (size_t i = 0; i < size; ++i) {
    const unsigned byte = static_cast<const unsigned char*>(argument)[i];
    line += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
  }
  return line + "\n";
}

void Log(const Kernel& kernel, const Grid& grid, const Outcome& outcome) {
  std::string line = kernel.name;
  for (int64_t field : std::initializer_list<int64_t>{
           kernel.vector_bytes, int64_t{grid.blocks.x} * grid.blocks.y, grid.threads, grid.cluster,
           int64_t(grid.shared_bytes), outcome.global_bytes}) {
    line += " " + std::to_string(field);
  }
  const std::lock_guard lock(mutex);
  launch_log.push_back(line);
  if (launch_log.size() > kLogLength) launch_log.pop_front();
}

}  // namespace

EMULATOR_EXPORT void emulator_configure(const Settings* given) {
  const std::lock_guard lock(mutex);
  settings = *given;
  // A real device keeps its properties, and the launcher counts on that. So others are another's.
  static std::map<std::array<int64_t, 8>, int> ordinals;
  ordinal = ordinals
                .try_emplace({settings.device, settings.sms, settings.shared_per_block,
                              settings.shared_per_sm, settings.architecture, settings.ptx,
                              settings.largest_cluster, settings.refuses_opt_in},
                             ordinals.size())
                .first->second;
}

EMULATOR_EXPORT int64_t emulator_take_queries() { return queries.exchange(0); }

// One line for each launch since the last call.
EMULATOR_EXPORT const char* emulator_take_log() {
  thread_local std::string text;
  const std::lock_guard lock(mutex);
  text.clear();
  for (const std::string& line : launch_log) text += line + "\n";
  launch_log.clear();
  return text.c_str();
}

}  // namespace emulator

using emulator::settings;

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
  using namespace emulator;
  const Kernel& kernel = KernelAt(function);
  if (settings.launch_error) return static_cast<cudaError_t>(settings.launch_error);
  if (!config->stream) return cudaErrorInvalidResourceHandle;  // only XLA's stream exists
  if (const cudaError_t error = CheckLimits(*config, function, kernel)) return error;
  if (ClusterSize(*config) > settings.largest_cluster) return cudaErrorLaunchOutOfResources;

  if (std::string* text = reinterpret_cast<const Stream*>(config->stream)->descriptions) {
    *text += Description(kernel, *config, arguments[0]);
    return cudaSuccess;
  }

  auto call = [&] {
    void* address = const_cast<void*>(function);
    if (IsOnRows(kernel)) {
      reinterpret_cast<RowKernel>(address)(*static_cast<const RowWork*>(arguments[0]));
    } else if (kernel.vector_bytes > 0) {
      reinterpret_cast<TileKernel>(address)(*static_cast<const Work*>(arguments[0]));
    } else {
      reinterpret_cast<MergeKernel>(address)(*static_cast<const MergeWork*>(arguments[0]));
    }
  };
  const Grid grid{call,
                  config->gridDim,
                  config->blockDim.x,
                  ClusterSize(*config),
                  config->dynamicSmemBytes,
                  reinterpret_cast<const Stream*>(config->stream)};
  const Outcome outcome = Run(grid);
  Log(kernel, grid, outcome);
  last_fault = kernel.name + ": " + outcome.fault;
  return outcome.fault.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* function,
                                           const cudaLaunchConfig_t* config) {
  ++emulator::queries;
  *clusters = emulator::ClusterSize(*config) <= settings.largest_cluster;
  return emulator::CheckLimits(*config, function, emulator::KernelAt(function));
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  ++emulator::queries;
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || settings.refuses_opt_in ||
      value > settings.shared_per_block) {
    return cudaErrorInvalidValue;
  }
  const std::lock_guard lock(emulator::mutex);
  emulator::opted_in[{emulator::ordinal, function}] = value;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  ++emulator::queries;
  if (settings.load_error) return static_cast<cudaError_t>(settings.load_error);
  const std::lock_guard lock(emulator::mutex);
  emulator::loaded.insert({emulator::ordinal, function});
  *attributes = {};
  attributes->ptxVersion = settings.ptx;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  ++emulator::queries;
  const std::map<cudaDeviceAttr, int64_t> known{
      {cudaDevAttrMultiProcessorCount, settings.sms},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, settings.shared_per_block},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, settings.shared_per_sm},
      {cudaDevAttrClusterLaunch, settings.architecture >= 90},
      {cudaDevAttrComputeCapabilityMajor, settings.architecture / 10},
      {cudaDevAttrComputeCapabilityMinor, settings.architecture % 10}};
  if (!known.count(attribute)) return cudaErrorInvalidValue;
  *value = known.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = emulator::ordinal;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = settings.driver;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorName(cudaError_t error) {
  thread_local std::string name;
  return (name = "CUDA error " + std::to_string(error)).c_str();
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure ? emulator::last_fault.c_str() : "refused by the emulator";
}
