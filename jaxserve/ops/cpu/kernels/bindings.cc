// The kernels as XLA FFI handlers. Python has checked the shapes; indices are checked here.
#include <algorithm>

#include "attention.h"
#include "choice.h"
#include "experts.h"
#include "matmul.h"
#include "packing.h"
#include "recurrence.h"
#include "rowwise.h"
#include "xla/ffi/api/ffi.h"

namespace jaxserve {
namespace {

namespace ffi = xla::ffi;
using ffi::Error;
using Bf16Array = ffi::Buffer<ffi::BF16>;
using FloatArray = ffi::Buffer<ffi::F32>;
using IntArray = ffi::Buffer<ffi::S32>;
using KeyArray = ffi::Buffer<ffi::U32>;
using KvArray = ffi::AnyBuffer;  // Its integer type tells its format.
template <class Buffer>
using Out = ffi::Result<Buffer>;

// XLA's pool, behind a type that spares the kernels from compiling XLA's headers.
class Threads : public ThreadPool {
 public:
  explicit Threads(ffi::ThreadPool& pool) : ThreadPool{pool.num_threads(), *this}, pool_(pool) {}

  void operator()(Task task, void* argument) const {
    pool_.Schedule([=] { task(argument); });
  }

 private:
  ffi::ThreadPool& pool_;
};

// The first axis against all the others.
template <class T, class Buffer>
Matrix<T> matrix(const Buffer& buffer) {
  auto shape = buffer.dimensions();
  Index columns = 1;
  for (size_t axis = 1; axis < shape.size(); ++axis) columns *= shape[axis];
  return {static_cast<T*>(buffer.untyped_data()), shape[0], columns};
}

template <class T, class Buffer>
Matrix<const T> live_rows(const Buffer& buffer, IntArray live) {
  Matrix<const T> rows = matrix<const T>(buffer);
  rows.rows = std::clamp<Index>(*live.typed_data(), 0, rows.rows);
  return rows;
}

// Reads a call's last operands in order. Their number depends on the weights' type and on LoRA.
class Operands {
 public:
  explicit Operands(ffi::RemainingArgs operands) : operands_(operands) {}

  PackedWeight weight() {
    ffi::AnyBuffer data = next();
    auto shape = data.dimensions().last(4);
    if (data.element_type() == ffi::S32) return grouped_weight(data);
    void* scales = data.element_type() == ffi::S8 ? next().untyped_data() : nullptr;
    return {data.untyped_data(), static_cast<float*>(scales), shape[0], 2 * shape[1]};
  }

  LowRank low_rank() {
    if (position_ == operands_.size()) return {};
    ffi::AnyBuffer slots = next(), shrink = next(), expand = next();
    return {slots.typed_data<int32_t>(),   shrink.typed_data<Bf16>(), expand.typed_data<Bf16>(),
            shrink.dimensions()[0],        shrink.dimensions()[1],    expand.dimensions()[1] / 2,
            2 * expand.dimensions()[2]};
  }

  // Null if none is left.
  Matrix<const Bf16> rows() {
    return position_ < operands_.size() ? matrix<const Bf16>(next()) : Matrix<const Bf16>{};
  }

 private:
  PackedWeight grouped_weight(ffi::AnyBuffer words) {
    ffi::AnyBuffer scales = next(), entries = next(), index = next(), last = next();
    const float* balance = last.element_type() == ffi::F32 ? last.typed_data<float>() : nullptr;
    if (balance) last = next();
    const int32_t* facts = last.typed_data<int32_t>();  // The code, inputs and group size.
    GroupedPanel first{Code(facts[0]), static_cast<uint32_t*>(words.untyped_data()),
                       static_cast<char*>(entries.untyped_data()), index.typed_data<int32_t>(),
                       facts[2], balance};
    auto shape = entries.dimensions().last(3);
    return {first.words, scales.typed_data<float>(), shape[0], round_up(facts[1], 2),
            first,       shape[1]};
  }

  ffi::AnyBuffer next() { return *operands_.get<ffi::AnyBuffer>(position_++); }

  ffi::RemainingArgs operands_;
  size_t position_ = 0;
};

template <class Multiply>
Error with_product(Bf16Array x, IntArray live, ffi::RemainingArgs rest, Multiply multiply) {
  Operands operands(rest);
  Product product{live_rows<Bf16>(x, live), operands.weight(), operands.low_rank()};
  if (!product.low_rank.has_slots_of(product.x.rows)) {
    return Error::InvalidArgument("a slot is outside the low-rank factors");
  }
  multiply(product);
  return Error::Success();
}

KvPool kv_pool(KvArray kv, Index pages, Index heads, Index head_dim) {
  Index page_blocks = kv.dimensions()[2];
  KvFormat format = kv.element_type() == ffi::S8   ? KvFormat::kInt8
                    : kv.element_type() == ffi::U8 ? KvFormat::kFp8
                                                   : KvFormat::kBf16;
  Index half_bytes = kv.size_bytes() / (pages * heads * page_blocks * 2);
  char* data = static_cast<char*>(kv.untyped_data());
  return {data, format, pages, heads, page_blocks, half_bytes, head_dim};
}

// Sets `out[row] = choose(row, its logits)` for the live rows, and zero for the others.
template <class T, class Choose>
Error for_live_logits(ffi::ThreadPool pool, FloatArray logits, IntArray live, T* out,
                      Choose choose) {
  Matrix<const float> rows = live_rows<float>(logits, live);
  std::fill(out + rows.rows, out + logits.dimensions()[0], T{});
  parallel_rows(Threads(pool), rows.rows, rows.columns,
                [&](Index row) { out[row] = choose(row, Logits{rows[row], rows.columns}); });
  return Error::Success();
}

// Any axes before the matrices' two make a stack, which the result has too.
Error Pack(ffi::ThreadPool pool, ffi::RemainingArgs matrices, Out<ffi::Buffer<ffi::U16>> out,
           bool gated) {
  auto shape = out->dimensions().last(4);
  Index panel_size = shape[1] * shape[2] * shape[3], columns = gated ? kHalfPanel : kPanelColumns;
  for (Index nth = 0; nth < Index(out->element_count()) / (shape[0] * panel_size); ++nth) {
    Bf16* next = out->typed_data() + nth * shape[0] * panel_size;
    for (size_t part = 0; part < matrices.size(); ++part) {
      Bf16Array stack = *matrices.get<Bf16Array>(part);
      Index rows = stack.dimensions().last(2)[0], inputs = stack.dimensions().back();
      Placement place{next, ceil_div(rows, columns), gated ? Index(part) * columns : 0, columns};
      pack_panels(Threads(pool), {stack.typed_data() + nth * rows * inputs, rows, inputs}, place);
      if (!gated) next += place.panels * panel_size;
    }
  }
  return Error::Success();
}

Error Embed(ffi::ThreadPool pool, IntArray ids, ffi::RemainingArgs weight, Out<FloatArray> out) {
  embed(Threads(pool), ids.typed_data(), Operands(weight).weight(), matrix<float>(*out));
  return Error::Success();
}

Error RmsNorm(ffi::ThreadPool pool, FloatArray x, Bf16Array scale, IntArray live,
              Out<Bf16Array> out, float offset, float epsilon) {
  rms_norm(Threads(pool), live_rows<float>(x, live), scale.typed_data(), offset, epsilon,
           matrix<Bf16>(*out));
  return Error::Success();
}

Error Rotate(ffi::ThreadPool pool, ffi::AnyBuffer x, FloatArray cos, FloatArray sin, IntArray live,
             Out<ffi::AnyBuffer> out) {
  auto rotate_as = [&](auto element) {
    using T = decltype(element);
    rotate(Threads(pool), live_rows<T>(x, live), matrix<const float>(cos), matrix<const float>(sin),
           x.dimensions()[2], matrix<T>(*out));
  };
  x.element_type() == ffi::BF16 ? rotate_as(Bf16{}) : rotate_as(float{});
  return Error::Success();
}

Error Linear(ffi::ThreadPool pool, Bf16Array x, IntArray live, ffi::RemainingArgs rest,
             ffi::RemainingRets results) {
  std::vector<Matrix<Bf16>> outs(results.size());
  for (size_t i = 0; i < outs.size(); ++i) outs[i] = matrix<Bf16>(**results.get<Bf16Array>(i));
  return with_product(x, live, rest,
                      [&](const Product& product) { linear(Threads(pool), product, outs); });
}

Error GatedLinear(ffi::ThreadPool pool, Bf16Array x, IntArray live, ffi::RemainingArgs rest,
                  Out<Bf16Array> out, int64_t kind, float alpha, float limit) {
  Activation activation{Activation::Kind(kind), alpha, limit};
  return with_product(x, live, rest, [&](const Product& product) {
    gated_linear(Threads(pool), product, activation, matrix<Bf16>(*out));
  });
}

Error AddLinear(ffi::ThreadPool pool, FloatArray, Bf16Array x, IntArray live,
                ffi::RemainingArgs rest, Out<FloatArray> residual) {
  return with_product(x, live, rest, [&](const Product& product) {
    add_linear(Threads(pool), product, matrix<float>(*residual));
  });
}

Error AddExperts(ffi::ThreadPool pool, FloatArray, Bf16Array x, IntArray experts,
                 FloatArray weights, IntArray live, ffi::RemainingArgs rest,
                 Out<FloatArray> residual, int64_t num_experts, bool has_biases,
                 bool changes_gate_up, int64_t kind, float alpha, float limit) {
  Operands operands(rest);
  Mixture mixture{live_rows<Bf16>(x, live),
                  matrix<const int32_t>(experts),
                  matrix<const float>(weights),
                  operands.weight(),
                  operands.weight(),
                  num_experts,
                  {Activation::Kind(kind), alpha, limit}};
  if (has_biases) {
    mixture.gate_biases = operands.rows();
    mixture.up_biases = operands.rows();
  }
  if (changes_gate_up) mixture.gate_up_change = operands.low_rank();
  mixture.down_change = operands.low_rank();
  for (const LowRank& change : {mixture.gate_up_change, mixture.down_change}) {
    if (!change.has_slots_of(mixture.x.rows, num_experts)) {
      return Error::InvalidArgument("a slot is outside the low-rank factors");
    }
  }
  const int32_t* first = mixture.experts.data;
  auto is_outside = [&](Index expert) { return expert < 0 || expert >= num_experts; };
  if (std::any_of(first, first + mixture.x.rows * mixture.experts.columns, is_outside)) {
    return Error::InvalidArgument("a token is routed to an expert that does not exist");
  }
  add_experts(Threads(pool), mixture, matrix<float>(*residual));
  return Error::Success();
}

Error ComputeLogits(ffi::ThreadPool pool, Bf16Array x, IntArray live, ffi::RemainingArgs rest,
                    Out<FloatArray> out) {
  return with_product(x, live, rest, [&](const Product& product) {
    logits(Threads(pool), product, matrix<float>(*out));
  });
}

Error AllocateKv(ffi::ThreadPool pool, Out<KvArray> out) {
  clear_kv(Threads(pool), kv_pool(*out, out->dimensions()[0], out->dimensions()[1], 0));
  return Error::Success();
}

Error WriteKv(ffi::ThreadPool pool, KvArray, Bf16Array keys, Bf16Array values, IntArray slots,
              Out<KvArray> out, int64_t pages, int64_t heads) {
  KvPool kv = kv_pool(*out, pages, heads, keys.dimensions()[2]);
  const int32_t* first = slots.typed_data();
  auto is_outside = [&](Index slot) { return slot >= kv.pages * kv.page_tokens(); };
  if (std::any_of(first, first + slots.element_count(), is_outside)) {
    return Error::InvalidArgument("a slot is outside the KV pool");
  }
  write_kv(Threads(pool), kv, matrix<const Bf16>(keys), matrix<const Bf16>(values), first);
  return Error::Success();
}

Error Attend(ffi::ThreadPool pool, Bf16Array queries, KvArray kv, IntArray page_table,
             IntArray kv_lens, IntArray query_starts, ffi::RemainingArgs sinks,
             Out<Bf16Array> out, float scale, int64_t window, bool causal, float soft_cap,
             int64_t pages, int64_t heads) {
  auto shape = queries.dimensions();
  Attention problem{queries.typed_data(),
                    out->typed_data(),
                    shape[0],
                    shape[1],
                    shape[2],
                    kv_pool(kv, pages, heads, shape[2]),
                    matrix<const int32_t>(page_table),
                    kv_lens.typed_data(),
                    query_starts.typed_data(),
                    scale,
                    window,
                    causal,
                    soft_cap,
                    Operands(sinks).rows().data};
  if (const char* fault = find_fault(problem)) return Error::InvalidArgument(fault);
  attend(Threads(pool), problem);
  return Error::Success();
}

// Calls `run` on the requests that have tokens, if they all lie within the batch and the state.
template <class Run>
Error with_spans(IntArray batch, Index tokens, Index rows, Run run) {
  const Span* first = reinterpret_cast<const Span*>(batch.typed_data());
  std::vector<Span> spans;
  for (const Span* span = first; span < first + batch.dimensions()[0]; ++span) {
    if (span->length == 0) continue;
    if (span->row < 0 || span->row >= rows || span->start < 0 || span->position < 0 ||
        span->kept < 1 || span->kept > span->length || span->start > tokens - span->length) {
      return Error::InvalidArgument("a request is outside the batch or the recurrent state");
    }
    spans.push_back(*span);
  }
  run(spans);
  return Error::Success();
}

Error Convolve(ffi::ThreadPool pool, FloatArray, FloatArray x, Bf16Array taps, IntArray batch,
               ffi::RemainingArgs bias, Out<FloatArray> windows, Out<FloatArray> out, bool silu) {
  auto shape = windows->dimensions();
  Convolution problem{windows->typed_data(),
                      shape[1],
                      matrix<const float>(x),
                      matrix<const Bf16>(taps),
                      Operands(bias).rows().data,
                      silu,
                      matrix<float>(*out)};
  return with_spans(batch, problem.x.rows, shape[0],
                    [&](const auto& spans) { convolve(Threads(pool), problem, spans); });
}

Error RunScan(ffi::ThreadPool pool, FloatArray, FloatArray queries, FloatArray keys,
              FloatArray values, FloatArray log_decays, FloatArray rates, IntArray batch,
              Out<FloatArray> matrices, Out<FloatArray> out, bool is_delta) {
  auto shape = matrices->dimensions();
  auto rows = matrix<const float, FloatArray>;
  Scan problem{matrices->typed_data(), shape[1],    keys.dimensions()[1],
               shape[2],               shape[3],    rows(queries),
               rows(keys),             rows(values), rows(log_decays),
               rows(rates),            is_delta,    matrix<float>(*out)};
  return with_spans(batch, problem.keys.rows, shape[0],
                    [&](const auto& spans) { scan(Threads(pool), problem, spans); });
}

// The operands are the targets, the sources, the row and the blocks.
Error CopyState(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets targets,
                bool saves) {
  size_t count = operands.size() - 2;
  std::vector<Extent> from, to;
  for (size_t i = 0; i < count; ++i) {
    bool is_target = i < targets.size(), is_pool = is_target == saves;
    auto array = is_target ? **targets.get<ffi::AnyBuffer>(i) : *operands.get<ffi::AnyBuffer>(i);
    IntArray indices = *operands.get<IntArray>(count + is_pool);
    Index length = array.dimensions()[0], size = array.size_bytes() / length;
    for (size_t n = 0; n < indices.element_count(); ++n) {
      Index index = indices.typed_data()[n];
      char* data = static_cast<char*>(array.untyped_data());
      bool exists = index >= 0 && index < length;
      (is_target ? to : from).push_back({exists ? data + index * size : nullptr, size});
    }
  }
  copy_runs(Threads(pool), from, to);
  return Error::Success();
}

Error Cutoff(ffi::ThreadPool pool, FloatArray logits, FloatArray temperature, FloatArray min_p,
             IntArray top_k, FloatArray top_p, IntArray live, Out<FloatArray> out) {
  return for_live_logits(pool, logits, live, out->typed_data(), [&](Index row, Logits values) {
    return cutoff(values, temperature.typed_data()[row], min_p.typed_data()[row],
                  top_k.typed_data()[row], top_p.typed_data()[row]);
  });
}

Error Draw(ffi::ThreadPool pool, FloatArray logits, FloatArray temperature, FloatArray cutoffs,
           KeyArray keys, IntArray live, Out<IntArray> out) {
  return for_live_logits(pool, logits, live, out->typed_data(), [&](Index row, Logits values) {
    return draw(values, temperature.typed_data()[row], cutoffs.typed_data()[row],
                keys.typed_data() + 2 * row);
  });
}

Error LogNormalizer(ffi::ThreadPool pool, FloatArray logits, IntArray live, Out<FloatArray> out) {
  return for_live_logits(pool, logits, live, out->typed_data(),
                         [](Index, Logits values) { return log_normalizer(values); });
}

template <class First, class... Rest, class Binding>
auto with_arguments(Binding&& binding) {
  if constexpr (sizeof...(Rest) == 0) {
    return std::move(binding).template Arg<First>();
  } else {
    return with_arguments<Rest...>(std::move(binding).template Arg<First>());
  }
}

auto takes_pool() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

template <class... Arguments>
auto takes() {
  return with_arguments<Arguments...>(takes_pool());
}

template <class Binding>
auto with_activation(Binding&& binding) {
  return std::move(binding)
      .template Attr<int64_t>("activation")
      .template Attr<float>("alpha")
      .template Attr<float>("limit");
}

}  // namespace

#define EXPORT(name, function, ...)                                                 \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* jaxserve_##name( \
      XLA_FFI_CallFrame*);                                                          \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxserve_##name, function, (__VA_ARGS__))

EXPORT(pack, Pack, takes_pool().RemainingArgs().Ret<ffi::Buffer<ffi::U16>>().Attr<bool>("gated"));
EXPORT(embed, Embed, takes<IntArray>().RemainingArgs().Ret<FloatArray>());
EXPORT(rms_norm, RmsNorm,
       takes<FloatArray, Bf16Array, IntArray>()
           .Ret<Bf16Array>()
           .Attr<float>("offset")
           .Attr<float>("epsilon"));
EXPORT(rotate, Rotate,
       takes<ffi::AnyBuffer, FloatArray, FloatArray, IntArray>().Ret<ffi::AnyBuffer>());
EXPORT(linear, Linear, takes<Bf16Array, IntArray>().RemainingArgs().RemainingRets());
EXPORT(gated_linear, GatedLinear,
       with_activation(takes<Bf16Array, IntArray>().RemainingArgs().Ret<Bf16Array>()));
EXPORT(add_linear, AddLinear,
       takes<FloatArray, Bf16Array, IntArray>().RemainingArgs().Ret<FloatArray>());
EXPORT(add_experts, AddExperts,
       with_activation(takes<FloatArray, Bf16Array, IntArray, FloatArray, IntArray>()
                           .RemainingArgs()
                           .Ret<FloatArray>()
                           .Attr<int64_t>("num_experts")
                           .Attr<bool>("has_biases")
                           .Attr<bool>("changes_gate_up")));
EXPORT(logits, ComputeLogits, takes<Bf16Array, IntArray>().RemainingArgs().Ret<FloatArray>());
EXPORT(allocate_kv, AllocateKv, takes_pool().Ret<KvArray>());
EXPORT(write_kv, WriteKv,
       takes<KvArray, Bf16Array, Bf16Array, IntArray>()
           .Ret<KvArray>()
           .Attr<int64_t>("pages")
           .Attr<int64_t>("heads"));
EXPORT(attend, Attend,
       takes<Bf16Array, KvArray, IntArray, IntArray, IntArray>()
           .RemainingArgs()
           .Ret<Bf16Array>()
           .Attr<float>("scale")
           .Attr<int64_t>("window")
           .Attr<bool>("causal")
           .Attr<float>("soft_cap")
           .Attr<int64_t>("pages")
           .Attr<int64_t>("heads"));
EXPORT(convolve, Convolve,
       takes<FloatArray, FloatArray, Bf16Array, IntArray>()
           .RemainingArgs()
           .Ret<FloatArray>()
           .Ret<FloatArray>()
           .Attr<bool>("silu"));
EXPORT(scan, RunScan,
       takes<FloatArray, FloatArray, FloatArray, FloatArray, FloatArray, FloatArray, IntArray>()
           .Ret<FloatArray>()
           .Ret<FloatArray>()
           .Attr<bool>("is_delta"));
EXPORT(copy_state, CopyState, takes_pool().RemainingArgs().RemainingRets().Attr<bool>("saves"));
EXPORT(
    cutoff, Cutoff,
    takes<FloatArray, FloatArray, FloatArray, IntArray, FloatArray, IntArray>().Ret<FloatArray>());
EXPORT(draw, Draw, takes<FloatArray, FloatArray, FloatArray, KeyArray, IntArray>().Ret<IntArray>());
EXPORT(log_normalizer, LogNormalizer, takes<FloatArray, IntArray>().Ret<FloatArray>());

}  // namespace jaxserve
