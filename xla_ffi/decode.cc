#include "xla_ffi/decode.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <initializer_list>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace jaxnorm {
namespace {

using ffi::DataType;

// clang-format off
constexpr const char* kRoleNames[kRoleCount] = {
  "x", "y", "dy", "dx", "residual", "dresidual", "signs", "mask", "scale", "bias", "pre_bias",
  "count", "mean", "var", "mean_error", "dmean", "dvar", "dscale", "dbias", "dpre_bias",
  "grad_sum", "grad_dot", "deviation_sum", "workspace", "dy_addend", "addend", "total", "dtotal"
};
// clang-format on

template <typename... Roles>
constexpr int64_t Set(Roles... roles) {
  return (int64_t{0} | ... | (int64_t{1} << roles));
}

struct Side {
  int64_t required, optional;
};

struct Signature {
  Side inputs, outputs;
};

constexpr int64_t kAffine = Set(kScale, kBias, kPreBias, kResidual);
constexpr int64_t kStatistics = Set(kCount, kMean, kVar);
constexpr int64_t kPullback = kAffine | Set(kSigns, kMask, kCount, kMeanError);

// These three are indexed by Op.
constexpr const char* kOpNames[] = {"forward", "backward",        "moments",
                                    "apply",   "backward_reduce", "backward_apply"};

constexpr Signature kSignatures[] = {
    {{Set(kX), kAffine | Set(kMask)}, {kStatistics | Set(kY), Set(kSigns, kMeanError)}},
    {{kStatistics | Set(kX, kDy), kPullback | Set(kDmean, kDvar, kDyAddend)},
     {Set(kDx), Set(kDresidual, kDscale, kDbias, kDpreBias)}},
    {{Set(kX), Set(kPreBias, kMask)}, {kStatistics, Set(kMeanError)}},
    {{Set(kX, kMean, kVar), kAffine | Set(kCount, kMeanError)}, {Set(kY), Set(kSigns)}},
    {{Set(kX, kDy, kMean, kVar), kPullback | Set(kDyAddend)},
     {Set(kGradSum, kGradDot), Set(kDeviationSum, kDresidual)}},
    {{Set(kX, kDy, kMean, kVar), kPullback | Set(kDmean, kDvar)}, {Set(kDx), Set(kDresidual)}},
};

constexpr int64_t kRowAffine = Set(kScale, kBias, kResidual);
constexpr int64_t kRowPullback = kRowAffine | Set(kMask, kCount, kMeanError);

constexpr Signature kRowSignatures[] = {
    {{Set(kX), kRowAffine | Set(kMask, kAddend)}, {Set(kY), kStatistics | Set(kMeanError, kTotal)}},
    {{Set(kX, kDy), kRowAffine | Set(kMask, kDtotal, kDyAddend)},
     {Set(kDx), Set(kDresidual, kDscale, kDbias)}},
    {{Set(kX), Set(kMask)}, {kStatistics, Set(kMeanError)}},
    {{Set(kX, kMean, kVar), kRowAffine | Set(kCount, kMeanError)}, {Set(kY), 0}},
    {{Set(kX, kDy, kMean, kVar), kRowPullback}, {Set(kDmean, kDvar), Set(kDscale, kDbias)}},
    {{Set(kX, kDy, kMean, kVar), kRowPullback | Set(kDmean, kDvar, kDtotal)},
     {Set(kDx), Set(kDresidual)}},
};

[[noreturn]] void Refuse(const std::string& why) { throw std::invalid_argument(why); }

void Require(bool holds, const char* rule) {
  if (!holds) Refuse(rule);
}

template <typename Sizes>
std::string Show(const Sizes& dims) {
  std::string text;
  for (int64_t size : dims) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

struct Attributes {
  // Bit r is set if the array of role r is present; arrays come in the order of their roles.
  int64_t inputs, outputs;
  // Which axes of x make up Shape's four. A reshape would do, but XLA makes a copy of some.
  int64_t sample_axes, channel_axis;
  int64_t activation;
  double epsilon;
  // The rest may be absent.
  double slope = 0.01;
  // On rows, the channels are all the axes from channel_axis on, in this many groups.
  int64_t rows = 0, groups = 1;
};

Attributes ReadAttributes(const ffi::Dictionary& given) {
  size_t known = 0;
  auto read = [&](const char* name, auto& field) {
    const auto value = given.get<std::remove_reference_t<decltype(field)>>(name);
    if (value.has_error()) Refuse(std::string(name) + " is missing or has the wrong type");
    field = *value;
    ++known;
  };
  Attributes attributes;
  read("inputs", attributes.inputs);
  read("outputs", attributes.outputs);
  read("sample_axes", attributes.sample_axes);
  read("channel_axis", attributes.channel_axis);
  read("activation", attributes.activation);
  read("epsilon", attributes.epsilon);
  // Programs of versions 1 and 2 hold the instruction set or tier that was forced at their export.
  known += given.contains("variant");
  if (given.contains("slope")) read("slope", attributes.slope);
  if (given.contains("rows")) {
    read("rows", attributes.rows);
    read("groups", attributes.groups);
  }
  Require(known == given.size(), "an attribute is unknown");
  return attributes;
}

// A call's arrays by role. Every accessor checks shape and type before it gives out a pointer.
class Arrays {
 public:
  template <typename Get>
  void Add(const std::string& what, int64_t present, Side side, size_t given, Get get) {
    Require(present >> kRoleCount == 0, "a role mask has unknown bits");
    if (static_cast<size_t>(__builtin_popcountll(present)) != given) {
      Refuse("the " + what + "s attribute does not name " + std::to_string(given) + " arrays");
    }
    size_t next = 0;
    for (int role = 0; role < kRoleCount; ++role) {
      if (!(present & Set(role))) {
        if (side.required & Set(role)) Refuse(what + " " + kRoleNames[role] + " is missing");
      } else if ((side.required | side.optional) & Set(role)) {
        buffers_[role] = get(next++);
      } else {
        Refuse(std::string(kRoleNames[role]) + " is not an " + what + " of this operation");
      }
    }
  }

  bool Has(Role role) const { return buffers_[role].has_value(); }
  DataType TypeOf(Role role) const { return buffers_[role]->element_type(); }

  ffi::Span<const int64_t> DimsOf(Role role) const { return buffers_[role]->dimensions(); }

  ffi::Span<const int64_t> DimsOf(Role role, size_t rank) const {
    const auto dims = DimsOf(role);
    if (dims.size() != rank) {
      Refuse(Name(role) + " must have rank " + std::to_string(rank) + ", got " + Show(dims));
    }
    return dims;
  }

  template <typename Sizes = std::initializer_list<int64_t>>
  void* Data(Role role, const Sizes& expected, DataType type) const {
    if (!Has(role)) return nullptr;
    const auto dims = DimsOf(role);
    if (!std::equal(dims.begin(), dims.end(), expected.begin(), expected.end())) {
      Refuse(Name(role) + " must have shape " + Show(expected) + ", got " + Show(dims));
    }
    if (TypeOf(role) != type) Refuse(Name(role) + " has the wrong element type");
    return buffers_[role]->untyped_data();
  }

  // How many of x's `total` samples or channels one row or column of a small array serves.
  int64_t Span(Role role, int axis, int64_t total) const {
    const int64_t size = DimsOf(role, 2)[axis];
    if (size == 0 || total % size != 0) {
      Refuse("axis " + std::to_string(axis) + " of " + Name(role) + " must divide " +
             std::to_string(total) + ", got " + std::to_string(size));
    }
    return total / size;
  }

 private:
  static std::string Name(Role role) { return kRoleNames[role]; }

  std::array<std::optional<ffi::AnyBuffer>, kRoleCount> buffers_;
};

Type KernelType(DataType type) {
  switch (type) {
    case DataType::F32:
      return Type::kF32;
    case DataType::BF16:
      return Type::kBF16;
    case DataType::F16:
      return Type::kF16;
    case DataType::F64:
      return Type::kF64;
    default:
      Refuse("x must be float32, bfloat16, float16 or float64");
  }
}

Shape ViewOf(ffi::Span<const int64_t> dims, const Attributes& attributes) {
  const int64_t rank = dims.size(), split = attributes.sample_axes, axis = attributes.channel_axis;
  Require(0 <= split && split <= axis && axis < rank,
          "channel_axis must be an axis of x behind the sample axes");
  Require(std::count(dims.begin(), dims.end(), 0) == 0, "x must not be empty");
  auto size = [&](int64_t begin, int64_t end) {
    return std::accumulate(dims.begin() + begin, dims.begin() + end, int64_t{1}, std::multiplies());
  };
  if (!attributes.rows) {
    return {size(0, split), size(split, axis), dims[axis], size(axis + 1, rank), 1, 1};
  }
  const int64_t channels = size(axis, rank), groups = attributes.groups;
  Require(groups > 0 && channels % groups == 0, "groups must divide the channels");
  return {size(0, split), size(split, axis), channels, 1, 1, channels / groups};
}

void ReadActivations(const Arrays& arrays, Call& call) {
  const Shape& shape = call.shape;
  const DataType own = arrays.TypeOf(kX);
  const bool on_rows = call.rows != Rows::kNo;
  auto own_or_f32 = [&](Role value, Role gradient) {
    auto is_f32 = [&](Role role) {
      return arrays.Has(role) && arrays.TypeOf(role) == DataType::F32;
    };
    return is_f32(value) || is_f32(gradient) ? DataType::F32 : own;
  };
  auto like_x = [&](Role role, DataType type) {
    return arrays.Data(role, arrays.DimsOf(kX), type);
  };
  call.x = like_x(kX, own);
  call.dx = like_x(kDx, own);
  DataType y_type = own_or_f32(kY, kDy);
  const DataType residual_type = own_or_f32(kResidual, kDresidual);
  if (const Role role = arrays.Has(kY) ? kY : kDy; on_rows && own == DataType::F32) {
    if (arrays.Has(role) && ffi::ByteWidth(arrays.TypeOf(role)) == 2) y_type = arrays.TypeOf(role);
  }
  call.y_type = KernelType(y_type);
  call.residual_type = KernelType(residual_type);
  call.y = like_x(kY, y_type);
  call.dy = like_x(kDy, y_type);
  call.addend = like_x(kAddend, own);
  call.total = like_x(kTotal, own);
  call.dtotal = like_x(kDtotal, own);
  Require(!call.addend == !call.total, "addend and total come together");
  call.residual = like_x(kResidual, residual_type);
  call.dresidual = like_x(kDresidual, residual_type);
  call.mask = static_cast<const uint8_t*>(
      on_rows ? arrays.Data(kMask, arrays.DimsOf(kX), DataType::PRED)
              : arrays.Data(kMask, {shape.samples, shape.outer, shape.inner}, DataType::PRED));
  if (arrays.Has(kSigns)) {
    Require(HasSigns(call.activation), "signs serve only ReLU and leaky ReLU");
    Require((shape.inner == 1 ? shape.channels : shape.inner) % 8 == 0,
            "signs need a contiguous run that 8 divides");
    Require(!(call.dy && call.residual), "signs replace the residual in the backward");
    const int64_t size = shape.samples * shape.outer * shape.channels * shape.inner;
    call.signs = static_cast<uint8_t*>(arrays.Data(kSigns, {size / 8}, DataType::U8));
  }
  call.dy_addend = like_x(kDyAddend, own_or_f32(kY, kDy));
  if (call.dy_addend && on_rows) {
    Require(y_type == own, "dy_addend needs dy in the type of x");
  } else if (call.dy_addend) {
    Require(call.activation == Activation::kRelu && call.signs && call.dresidual,
            "dy_addend needs ReLU, signs and dresidual");
    Require(y_type == own && residual_type == own,
            "dy_addend needs dy and dresidual in the type of x");
  }
  Require(call.op != Op::kBackwardReduce || !call.dresidual || call.dy_addend,
          "this operation writes dresidual only with dy_addend");
}

void ReadSmallArrays(const Arrays& arrays, Call& call) {
  Shape& shape = call.shape;
  const DataType type = call.type == Type::kF64 ? DataType::F64 : DataType::F32;
  auto rows = [&](Role role, int64_t span) {
    return arrays.Data(role, {shape.samples / span, shape.channels}, type);
  };
  auto parameter = [&](Role role) {
    const int64_t span = arrays.Has(role) ? arrays.Span(role, 0, shape.samples) : 1;
    return Parameter{rows(role, span), span};
  };
  auto statistic = [&](Role role) {
    return arrays.Data(role, {shape.samples / shape.pool, shape.channels / shape.group}, type);
  };

  if (call.rows == Rows::kNo) {
    shape.pool = arrays.Span(kMean, 0, shape.samples);
    shape.group = arrays.Span(kMean, 1, shape.channels);
  }
  call.count = statistic(kCount);
  call.mean = statistic(kMean);
  call.var = statistic(kVar);
  call.mean_error = statistic(kMeanError);
  call.dmean = statistic(kDmean);
  call.dvar = statistic(kDvar);
  Require(!call.dmean == !call.dvar, "dmean and dvar come together");
  Require(!call.dmean || call.count || call.op == Op::kBackwardReduce, "dmean and dvar need count");

  call.scale = parameter(kScale);
  call.bias = parameter(kBias);
  call.pre_bias = parameter(kPreBias);
  Require(!call.pre_bias.data || shape.pool == 1, "pre_bias needs statistics for each sample");

  for (Role role : {kDscale, kDbias, kDpreBias}) {
    if (arrays.Has(role)) call.grad_span = arrays.Span(role, 0, shape.samples);
  }
  Require(call.grad_span == 1 || shape.pool == 1,
          "samples that share statistics need a gradient row each");
  call.dscale = rows(kDscale, call.grad_span);
  call.dbias = rows(kDbias, call.grad_span);
  call.dpre_bias = rows(kDpreBias, call.grad_span);
  Require(!call.dpre_bias || call.pre_bias.data, "dpre_bias needs pre_bias");

  if (call.rows != Rows::kNo) {
    const int64_t span = RowSpan(call);
    for (const Parameter& each : {call.scale, call.bias}) {
      Require(!each.data || each.span % span == 0, "the parameters' rows must nest");
    }
    Require(!(call.dscale || call.dbias) || call.grad_span == span,
            "each row of a parameter needs a row of the gradients");
  }

  call.grad_sum = rows(kGradSum, 1);
  call.grad_dot = rows(kGradDot, 1);
  call.deviation_sum = rows(kDeviationSum, 1);
}

template <typename T>
T Unwrap(ffi::ErrorOr<T> buffer) {
  if (buffer.has_error()) Refuse(buffer.error().message());
  return *buffer;
}

Call Read(Op op, ffi::RemainingArgs args, ffi::RemainingRets rets, const Attributes& attributes) {
  Require(attributes.rows >= 0 && attributes.rows <= 2, "the kind of rows is unknown");
  const Signature& signature = (attributes.rows ? kRowSignatures : kSignatures)[int(op)];
  Arrays arrays;
  arrays.Add("input", attributes.inputs, signature.inputs, args.size(),
             [&](size_t i) { return Unwrap(args.get<ffi::AnyBuffer>(i)); });
  arrays.Add("output", attributes.outputs,
             {signature.outputs.required, signature.outputs.optional | Set(kWorkspace)},
             rets.size(), [&](size_t i) { return *Unwrap(rets.get<ffi::AnyBuffer>(i)); });
  Require(attributes.activation >= 0 && attributes.activation < kActivationCount,
          "the activation is unknown");
  Require(std::isfinite(attributes.slope), "the slope must be finite");
  Require(attributes.epsilon >= 0, "epsilon must not be negative");

  Call call{op,
            ViewOf(arrays.DimsOf(kX), attributes),
            KernelType(arrays.TypeOf(kX)),
            static_cast<Activation>(attributes.activation),
            attributes.slope,
            attributes.epsilon,
            static_cast<Rows>(attributes.rows)};
  ReadActivations(arrays, call);
  ReadSmallArrays(arrays, call);
  if (arrays.Has(kWorkspace)) {
    const int64_t bytes = arrays.DimsOf(kWorkspace, 1)[0];
    call.workspace = arrays.Data(kWorkspace, {bytes}, DataType::U8);
    call.workspace_bytes = bytes;
  }
  return call;
}

}  // namespace

const char* OpName(Op op) { return kOpNames[static_cast<int>(op)]; }

ffi::Error Failure(Op op, ffi::ErrorCode code, const std::string& why) {
  return ffi::Error(code, std::string("jaxnorm_") + OpName(op) + ": " + why);
}

ffi::ErrorOr<Call> Decode(Op op, ffi::RemainingArgs args, ffi::RemainingRets rets,
                          const ffi::Dictionary& attributes) {
  try {
    return Read(op, args, rets, ReadAttributes(attributes));
  } catch (const std::invalid_argument& error) {
    return ffi::Unexpected(Failure(op, ffi::ErrorCode::kInvalidArgument, error.what()));
  }
}

}  // namespace jaxnorm
