// What __init__.py calls: the CUDA handlers, dressed as CPU ones, and the planner on its own.
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "tests/emulator/grid.h"
#include "tests/emulator/settings.h"
#include "xla_ffi/cuda/handlers.h"
#include "xla_ffi/cuda/launch.h"
#include "xla_ffi/cuda/probe.h"

namespace emulator {
namespace {

using namespace jaxnorm;
using namespace jaxnorm::cuda;

thread_local Stream stream;

// Moves a call's arrays to allocations of their exact size, with the results poisoned, so that
// stray accesses and unwritten elements show. Copies the results back when it ends.
class DeviceMemory {
 public:
  explicit DeviceMemory(const XLA_FFI_CallFrame& frame) {
    stream.arrays.clear();
    for (int64_t i = 0; i < frame.args.size; ++i) Add(frame.args.args[i], false);
    for (int64_t i = 0; i < frame.rets.size; ++i) Add(frame.rets.rets[i], true);
  }

  ~DeviceMemory() {
    for (const Moved& array : moved_) {
      if (array.is_result && array.bytes > 0) {
        std::memcpy(array.home, array.buffer->data, array.bytes);
      }
      array.buffer->data = array.home;
    }
  }

 private:
  struct Moved {
    XLA_FFI_Buffer* buffer;
    void* home;
    size_t bytes;
    bool is_result;
    std::vector<unsigned char> storage;
  };

  void Add(void* array, bool is_result) {
    auto* buffer = static_cast<XLA_FFI_Buffer*>(array);
    const ffi::AnyBuffer view(buffer);
    const size_t bytes = view.size_bytes();
    if (settings.edge_blocks == 0) {         // else the arrays are huge, and mostly never touched
      for (const Moved& earlier : moved_) {  // a result that takes an operand's place
        if (!is_result || earlier.home != buffer->data || bytes == 0) continue;
        void* const place = earlier.buffer->data;
        moved_.push_back({buffer, buffer->data, bytes, true, {}});
        buffer->data = place;
        return;
      }
      const size_t shift = settings.misalign ? ffi::ByteWidth(view.element_type()) : 0;
      moved_.push_back({buffer, buffer->data, bytes, is_result,
                        std::vector<unsigned char>(shift + bytes, kPoison)});
      unsigned char* copy = moved_.back().storage.data() + shift;
      if (!is_result && bytes > 0) std::memcpy(copy, buffer->data, bytes);
      buffer->data = copy;
    }
    stream.arrays.push_back({static_cast<unsigned char*>(buffer->data), bytes});
  }

  std::vector<Moved> moved_;
};

template <int kOp>
XLA_FFI_Error* Handler(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Handler* const handler = HandlerOf(static_cast<Op>(kOp));
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    return handler(frame);
  }
  // XLA runs this stage only on GPU.
  XLA_FFI_CallFrame initializing = *frame;
  initializing.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* const error = Initializer(&initializing)) return error;

  // XLA has no stream on CPU, so the handler gets an API that gives out ours.
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = &stream;
    return nullptr;
  };
  const XLA_FFI_Api* const own_api = frame->api;
  const DeviceMemory memory(*frame);
  frame->api = &api;
  XLA_FFI_Error* const error = handler(frame);
  frame->api = own_api;
  return error;
}

Shape ShapeAt(const int64_t* sizes) {
  return {sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5]};
}

const char* Keep(std::string text) {
  thread_local std::string kept;
  return (kept = std::move(text)).c_str();
}

}  // namespace

EMULATOR_EXPORT XLA_FFI_Handler* emulator_handler(int op) {
  constexpr XLA_FFI_Handler* kHandlers[kOpCount] = {Handler<0>, Handler<1>, Handler<2>,
                                                    Handler<3>, Handler<4>, Handler<5>};
  return kHandlers[op];
}

// Negative if the problem is refused.
EMULATOR_EXPORT int64_t emulator_workspace_bytes(int op, int itemsize, const int64_t* shape) {
  try {
    return WorkspaceBytes(static_cast<Op>(op), itemsize, ShapeAt(shape));
  } catch (const std::logic_error&) {
    return -1;
  }
}

EMULATOR_EXPORT void emulator_force_tier(int tier) { ForceTier(static_cast<Tier>(tier)); }

EMULATOR_EXPORT const char* emulator_last_tier(int op) {
  return TierName(LastTier(static_cast<Op>(op)));
}

EMULATOR_EXPORT const char* emulator_probe(int machine_code, int ptx, int toolkit) {
  return Keep(Probe({{machine_code}, ptx, toolkit}, {0}));
}

// One line for each launch. See `described` in __init__.py for the options.
EMULATOR_EXPORT const char* emulator_describe(int op, const int64_t* shape,
                                              const int64_t* options) {
  void* const array = reinterpret_cast<void*>(1 << 20);  // aligned, and never touched
  const bool residual = options[3], add = options[4];
  Call call{Op(op), ShapeAt(shape), Type(options[0]), Activation(options[1]),
            0.01,   1e-5,           Rows(options[2])};
  const bool has_bias = call.rows != Rows::kUncentered;
  call.x = call.workspace = array;
  call.workspace_bytes = options[6];
  call.scale = {array, options[5]};
  if (has_bias) call.bias = call.scale;
  if (call.rows == Rows::kNo) call.count = call.mean = call.var = call.mean_error = array;
  if (residual) call.signs = static_cast<uint8_t*>(array);
  if (call.op == Op::kForward) {
    call.y = array;
    if (residual) call.residual = array;
    if (add) call.addend = call.total = array;
  } else {
    call.dy = call.dx = call.dscale = array;
    call.grad_span = options[5];
    if (has_bias) call.dbias = array;
    if (residual) call.dresidual = array;
    if (add) call.dtotal = array;
  }
  std::string text;
  Stream describing{&text, {}};
  std::string error = LoadKernels();
  error += Launch(call, reinterpret_cast<cudaStream_t>(&describing));
  return Keep(text + error);
}

// One line for each pass of each plan. `options` are Problem's fields from itemsize on.
EMULATOR_EXPORT const char* emulator_plans(int op, const int64_t* shape, const int64_t* options,
                                           int tier) {
  const Problem problem{static_cast<Op>(op), ShapeAt(shape),  int(options[0]), int(options[1]),
                        int(options[2]),     options[3] != 0, options[4] != 0, int(options[5]),
                        options[6],          options[7]};
  const Device device{int(settings.architecture), int(settings.sms), int(settings.shared_per_block),
                      int(settings.shared_per_sm), settings.architecture >= 90};
  std::string text;
  for (const Plan& plan : PlansFor(problem, device, static_cast<Tier>(tier))) {
    for (const Pass& pass : plan.passes) {
      const Tiling& tiling = pass.tiling;
      text += std::string(TierName(plan.tier)) + " " + OpName(pass.kernel);
      for (int64_t field : std::initializer_list<int64_t>{
               tiling.layout.vector * problem.itemsize, tiling.Blocks(), tiling.threads,
               tiling.cluster, pass.shared.bytes, pass.workspace.bytes, tiling.steps, tiling.rounds,
               ContiguousBytes(problem, tiling), WaveBlocks(problem, device, pass),
               jaxnorm::cuda::Registers(pass.kernel, problem.itemsize)}) {
        text += " " + std::to_string(field);
      }
      text += "\n";
    }
  }
  return Keep(text);
}

}  // namespace emulator
