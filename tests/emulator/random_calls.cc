// random_calls COUNT SEED: makes random calls of the kernels, for the sanitizers to watch.
//
// Each call goes through the handlers' checks, and then runs on every instruction set and in every
// CUDA tier of the emulator. Its arrays are allocated at their exact size. Some calls have one
// array of a wrong size, which the checks must refuse unless it is harmless. The values are left to
// the oracle in Python: here every result only has to be written, and not NaN.
#include <cstring>
#include <iostream>
#include <map>
#include <random>
#include <thread>

#include "tests/emulator/grid.h"
#include "tests/emulator/settings.h"
#include "xla_ffi/cpu/instruction_sets.h"
#include "xla_ffi/cpu/run.h"
#include "xla_ffi/cuda/launch.h"
#include "xla_ffi/decode.h"

namespace jaxnorm {
namespace {

using Dims = std::vector<int64_t>;
using ffi::DataType;

std::mt19937_64 engine;

bool Chance(double probability) { return std::bernoulli_distribution(probability)(engine); }

template <typename T = int64_t>
T OneOf(std::initializer_list<T> values) {
  return values.begin()[engine() % values.size()];
}

struct Array {
  DataType type;
  Dims dims;
  bool is_result;
  unsigned char* data = nullptr;
  size_t bytes = 0;
  std::shared_ptr<unsigned char> storage{};

  // XLA aligns arrays to 64 bytes, but only an element's alignment is promised.
  void Allocate(bool misaligned) {
    const size_t item = ffi::ByteWidth(type), shift = misaligned ? item : 0;
    bytes = item;
    for (int64_t size : dims) bytes *= size;
    static constexpr std::align_val_t kLine{64};
    storage.reset(static_cast<unsigned char*>(operator new(shift + bytes, kLine)),
                  [](void* memory) { operator delete(memory, kLine); });
    data = storage.get() + shift;
    // In every float type these are small positive numbers. Masks and signs get 0 and 1.
    const size_t drawn = std::min<size_t>(bytes, 8 * 1009);
    for (size_t i = 0; i < drawn; ++i) {
      data[i] = item == 1 ? engine() % 4 != 0 : i % item == item - 1 ? 0x3f : 0x80 | engine();
    }
    for (size_t i = drawn; i < bytes; i += drawn) {
      std::memcpy(data + i, data, std::min(drawn, bytes - i));
    }
  }

  // As the poison is, and whatever is computed from it.
  bool HasNan() const {
    const size_t item = ffi::ByteWidth(type);
    const int infinity = type == DataType::F16 ? 0x7c00 : type == DataType::F64 ? 0x7ff0 : 0x7f80;
    for (size_t end = item; item > 1 && end <= bytes; end += item) {
      if (((data[end - 1] & 0x7f) << 8 | data[end - 2]) > infinity) return true;
    }
    return false;
  }
};

struct Request {
  Op op;
  std::map<Role, Array> arrays;
  std::map<std::string, int64_t> integers;  // the attributes, in the order that XLA gives them
};

Shape DrawShape(bool rows, bool large) {
  while (true) {
    const int64_t pool = rows ? 1 : OneOf({1, 1, 1, 2, 5, 40});
    const int64_t group = OneOf({1, 1, 2, 3, 4, 10, 32, 96, 300, 2100, 40000});
    const Shape shape{pool * OneOf({1, 1, 2, 3, 14, 90, 700}),
                      rows ? OneOf({1, 1, 1, 2, 4}) : OneOf({1, 2, 7, 8, 100, 333, 1024, 5000}),
                      group * OneOf({1, 1, 1, 2, 3, 8, 17, 32, 136}),
                      rows ? 1 : OneOf({1, 1, 1, 1, 2, 3, 8, 12, 49, 64, 1001, 4096}),
                      pool,
                      group};
    const double size = 1.0 * shape.samples * shape.outer * shape.channels * shape.inner;
    // From 8 MiB on, the CPU kernels write past the cache.
    if (large ? 4.2e6 < size && size < 5e6 : size < 5e4) return shape;
  }
}

Request Draw(bool large) {
  const Op op = Op(engine() % kOpCount);
  const bool rows = Chance(0.4), whole = op == Op::kForward || op == Op::kBackward;
  const bool applies = op == Op::kForward || op == Op::kApply;
  const bool pulls = !applies && op != Op::kMoments, gives_dx = pulls && op != Op::kBackwardReduce;
  const bool plain = Chance(0.5);
  const Shape shape = DrawShape(rows, large);
  const auto [samples, outer, channels, inner, pool, group] = shape;
  const auto own = OneOf({DataType::F32, DataType::BF16, DataType::F16, DataType::F64});
  const auto real = own == DataType::F64 ? own : DataType::F32;
  const auto other = rows && own == DataType::F32 ? DataType::BF16 : DataType::F32;
  const auto y_type = plain || Chance(0.6) ? own : other;
  const auto residual_type = plain || Chance(0.6) ? own : DataType::F32;
  const int64_t activation = Chance(0.6) ? engine() % (rows ? 1 : 3) : engine() % kActivationCount;
  const int64_t span = pool == 1 && Chance(0.7) ? samples : 1;
  const Dims x = rows ? Dims{samples, outer, channels} : Dims{samples, outer, channels, inner};
  const Dims statistic{samples / pool, channels / group}, parameter{samples / span, channels};

  Request request{op, {}, {{"activation", activation}, {"channel_axis", 2}, {"sample_axes", 1}}};
  auto add = [&](bool wanted, Role role, DataType type, const Dims& dims, bool is_result = false) {
    if (wanted) request.arrays[role] = {type, dims, is_result};
    return wanted;
  };
  add(true, kX, own, x);
  add(applies, kY, y_type, x, true);
  add(pulls, kDy, y_type, x);
  add(gives_dx, kDx, own, x, true);
  add(!plain && op != Op::kApply && Chance(0.5), kMask, DataType::PRED,
      rows ? x : Dims{samples, outer, inner});
  const bool adds = op != Op::kMoments && Chance(0.4);
  const bool has_bytes = !rows && (inner == 1 ? channels : inner) % 8 == 0;
  const bool signs = add(adds && has_bytes && HasSigns(Activation(activation)), kSigns,
                         DataType::U8, {samples * outer * channels * inner / 8}, applies);
  add(adds && !(pulls && signs), kResidual, residual_type, x);
  add(adds && gives_dx, kDresidual, residual_type, x, true);
  const bool may_sum_dy = rows || (signs && activation == 1 && residual_type == own);
  add(op == Op::kBackward && may_sum_dy && y_type == own && Chance(0.4), kDyAddend, own, x);
  add(add(rows && op == Op::kForward && Chance(0.5), kAddend, own, x), kTotal, own, x, true);
  add(rows && gives_dx && Chance(0.5), kDtotal, own, x);

  const bool gives_gradients = op == Op::kBackward || (rows && op == Op::kBackwardReduce);
  for (const auto& [role, gradient] : {std::pair{kScale, kDscale}, {kBias, kDbias}}) {
    const bool has = add(op != Op::kMoments && Chance(0.8), role, real, parameter);
    add(has && gives_gradients, gradient, real, parameter, true);
  }
  const bool pre_bias = add(!rows && pool == 1 && Chance(0.3), kPreBias, real, parameter);
  add(pre_bias && gives_gradients, kDpreBias, real, parameter, true);
  for (Role role : {kCount, kMean, kVar, kMeanError}) {
    add(!(rows && whole), role, real, statistic, op == Op::kForward || op == Op::kMoments);
  }
  const bool reduces = op == Op::kBackwardReduce;
  const bool corrects = op == Op::kBackwardApply && (plain || Chance(0.5));
  for (Role role : {kDmean, kDvar})
    add(corrects || (rows && reduces), role, real, statistic, reduces);
  for (Role role : {kGradSum, kGradDot, kDeviationSum}) {
    add(reduces && !rows && (pre_bias || role != kDeviationSum), role, real, {samples, channels},
        true);
  }

  const int item = ffi::ByteWidth(own);
  const int64_t row_parts = OneOf({1, 3, 20}) * outer * (samples / span) * channels;
  add(true, kWorkspace, DataType::U8,
      {rows ? 16 + row_parts * 2 * std::max(item, 4) : cuda::WorkspaceBytes(op, item, shape)},
      true);
  if (rows) request.integers.insert({{"rows", OneOf({1, 2})}, {"groups", channels / group}});
  return request;
}

ffi::ErrorOr<Call> Decoded(Request& request) {
  std::map<Role, XLA_FFI_Buffer> buffers;
  std::vector<void*> sides[2];
  for (auto& [role, array] : request.arrays) {
    buffers[role] = {XLA_FFI_Buffer_STRUCT_SIZE,   nullptr,
                     XLA_FFI_DataType(array.type), array.data,
                     int64_t(array.dims.size()),   array.dims.data()};
    sides[array.is_result].push_back(&buffers[role]);
    request.integers[array.is_result ? "outputs" : "inputs"] |= int64_t{1} << role;
  }
  double epsilon = 0.01;
  std::map<std::string, XLA_FFI_Scalar> scalars{{"epsilon", {XLA_FFI_DataType_F64, &epsilon}}};
  for (auto& [name, value] : request.integers) scalars[name] = {XLA_FFI_DataType_S64, &value};
  std::map<std::string, XLA_FFI_ByteSpan> spans;
  std::vector<XLA_FFI_ByteSpan*> names;
  std::vector<void*> values;
  for (auto& [name, scalar] : scalars) {
    names.push_back(&(spans[name] = {name.data(), name.size()}));
    values.push_back(&scalar);
  }
  std::vector arg_types(sides[0].size(), XLA_FFI_ArgType_BUFFER);
  std::vector ret_types(sides[1].size(), XLA_FFI_RetType_BUFFER);
  std::vector types(values.size(), XLA_FFI_AttrType_SCALAR);
  const XLA_FFI_Args args{0, nullptr, int64_t(sides[0].size()), arg_types.data(), sides[0].data()};
  const XLA_FFI_Rets rets{0, nullptr, int64_t(sides[1].size()), ret_types.data(), sides[1].data()};
  const XLA_FFI_Attrs attrs{
      0, nullptr, int64_t(values.size()), types.data(), names.data(), values.data()};
  return Decode(request.op, {&args, 0}, {&rets, 0}, ffi::Dictionary(&attrs));
}

std::string RunOnCpu(const Call& call, const cpu::InstructionSet& set) {
  std::vector<std::thread> threads;
  const cpu::Workers workers(OneOf({1, 2, 7}), [&](auto task) { threads.emplace_back(task); });
  call.rows == Rows::kNo ? cpu::Run(call, *set.passes, workers) : RunRows(call, set.rows, workers);
  for (std::thread& thread : threads) thread.join();
  return "";
}

std::string RunOnEmulator(const Call& call, const Request& request, cuda::Tier tier) {
  const bool t4 = Chance(0.3);
  const int64_t architecture = t4 ? 75 : 90, shared = (t4 ? 64 : 227) << 10;
  auto& settings = emulator::settings = {};
  settings.sms = OneOf({1, 4, 132}), settings.driver = 99000, settings.largest_cluster = 8;
  settings.shared_per_block = shared, settings.shared_per_sm = t4 ? shared : shared + 1024;
  settings.architecture = settings.ptx = architecture, settings.seed = engine() % 1000;
  settings.device = 1000 * architecture + settings.sms;
  emulator::Stream stream;
  for (const auto& [role, array] : request.arrays)
    stream.arrays.push_back({array.data, array.bytes});
  cuda::ForceTier(tier);
  const std::string error = cuda::LoadKernels();
  return error.empty() ? cuda::Launch(call, reinterpret_cast<cudaStream_t>(&stream)) : error;
}

// Empty if all went well.
std::string Try(bool large, int& runs) {
  Request request = Draw(large);
  const bool spoiled = !large && Chance(0.15), misaligned = Chance(0.15);
  if (spoiled) {
    auto& [role, array] = *std::next(request.arrays.begin(), engine() % request.arrays.size());
    if (int64_t& size = array.dims[engine() % array.dims.size()]; size) size -= role != kWorkspace;
  }
  for (auto& [role, array] : request.arrays) array.Allocate(misaligned);
  const auto call = Decoded(request);
  if (call.has_error()) return spoiled ? "" : call.error().message();

  std::string errors;
  auto check = [&](const std::string& name, auto run) {
    for (auto& [role, array] : request.arrays) {
      if (array.is_result) std::memset(array.data, emulator::kPoison, array.bytes);
    }
    std::string error = run();
    if (spoiled && error == "the workspace is too small") return;
    for (auto& [role, array] : request.arrays) {
      if (array.is_result && array.HasNan())
        error += " role " + std::to_string(role) + " holds NaN";
    }
    if (!error.empty()) errors += name + ": " + error + "\n";
    ++runs;
  };
  for (const auto& set : cpu::InstructionSets()) {
    if (!call->dy_addend) check(set.name, [&] { return RunOnCpu(*call, set); });
  }
  for (auto tier : {cuda::Tier::kBlock, cuda::Tier::kCluster, cuda::Tier::kStreaming}) {
    // A forced cluster for each of many small statistics would take minutes.
    const bool crowded = call->shape.samples * call->shape.channels / call->shape.group > 300;
    if (large || (tier == cuda::Tier::kCluster && crowded)) continue;
    check(TierName(tier), [&] { return RunOnEmulator(*call, request, tier); });
  }
  return errors;
}

}  // namespace
}  // namespace jaxnorm

int main(int argc, char** argv) {
  if (argc != 3) return std::cerr << "usage: random_calls COUNT SEED\n", 2;
  const int count = std::stoi(argv[1]), first = std::stoi(argv[2]);
  int runs = 0;
  for (int seed = first; seed < first + count; ++seed) {
    jaxnorm::engine.seed(seed);
    const std::string error = jaxnorm::Try(seed % 50 == 0, runs);
    if (!error.empty()) return std::cerr << "seed " << seed << ": " << error << "\n", 1;
  }
  std::cout << count << " calls passed, in " << runs << " runs\n";
  return runs < count;
}
