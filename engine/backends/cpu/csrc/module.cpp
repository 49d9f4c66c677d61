// The Python module. Arrays come as numpy views; _native.pyi gives the signatures.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "arrays.h"
#include "check.h"
#include "lora.h"
#include "program_module.h"
#include "sampler.h"
#include "slab_module.h"

using namespace nanobind::literals;

namespace headrace {
namespace {

using Table = Array<float, 2>;
using AnyMatrix = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

Matrix matrix_of(const Table& array) {
  return {array.data(), array.shape(0), array.shape(1), ptrdiff_t(array.shape(1))};
}

// numpy has no bfloat16, so it comes as int16. MXFP4 comes as bytes.
DenseMatrix dense_of(const AnyMatrix& array) {
  require(array.shape(0) < 1 << 28 && array.shape(1) < 1 << 28, "a weight is too large");
  if (array.dtype() == nb::dtype<uint8_t>()) {
    require(array.shape(1) % kMxfp4BlockBytes == 0, "a row in MXFP4 must be whole blocks");
    const int inputs = int(array.shape(1)) / kMxfp4BlockBytes * kMxfp4Block;
    return {array.data(), kMxfp4, int(array.shape(0)), inputs};
  }
  const bool wide = array.dtype() == nb::dtype<float>();
  require(wide || array.dtype() == nb::dtype<int16_t>(), "a weight must be float32 or bfloat16");
  return {array.data(), wide ? kFloat32 : kBfloat16, int(array.shape(0)), int(array.shape(1))};
}

std::shared_ptr<Weights> pack(Machine& machine, Format format, const std::vector<AnyMatrix>& arrays,
                              const std::optional<Floats>& bias, Epilogue epilogue) {
  require(!arrays.empty(), "there is no weight to pack");
  std::vector<DenseMatrix> parts;
  for (const auto& array : arrays) parts.push_back(dense_of(array));
  auto weights = std::make_shared<DenseWeights>(
      machine, format, parts, bias ? span_of(*bias) : std::span<const float>(), epilogue);
  const nb::gil_scoped_release unlocked;
  weights->fill(parts, machine.pool);
  return weights;
}

// Keeps the GIL: this takes about a microsecond for each token.
void embed(const Weights& weights, const Ints& ids, float scale, const Table& result) {
  require(result.shape(0) == ids.size() && result.shape(1) == size_t(weights.inputs),
          "the result has the wrong shape");
  float* to = result.data();
  for (const int id : span_of(ids)) {
    require(id >= 0 && id < weights.outputs, "a token is not in the vocabulary");
    weights.read_row(id, scale, to);
    to += weights.inputs;
  }
}

// Reads Python's Adjustments, and keeps the arrays that they point into.
class AdjustmentReader {
 public:
  void read(nb::handle from, SampleRow& row) {
    if (const nb::object bias = from.attr("bias"); !bias.is_none()) {
      row.bias_ids = hold<int32_t>(bias[0]);
      row.bias_values = hold<float>(bias[1]);
    }
    if (const nb::object penalties = from.attr("penalties"); !penalties.is_none()) {
      row.history = hold<int32_t>(penalties.attr("history"));
      row.output_start = nb::cast<size_t>(penalties.attr("output_start"));
      row.presence = float(nb::cast<double>(penalties.attr("presence")));
      row.frequency = float(nb::cast<double>(penalties.attr("frequency")));
      row.repetition = float(nb::cast<double>(penalties.attr("repetition")));
    }
    if (const nb::object mask = from.attr("mask"); !mask.is_none()) row.mask = hold<uint32_t>(mask);
  }

 private:
  template <class T>
  std::span<const T> hold(const nb::object& object) {
    const auto array = nb::cast<Array<const T>>(object);
    held_.emplace_back(array);
    return span_of(array);
  }

  std::vector<nb::ndarray<nb::ro>> held_;
};

void sample_rows(Machine& machine, const Table& logits, const Array<const uint8_t>& params,
                 const nb::dict& adjustments, const Table& table) {
  require(params.size() % sizeof(RowParams) == 0, "the rows' parameters have the wrong layout");
  std::vector<SampleRow> rows(params.size() / sizeof(RowParams));
  for (size_t i = 0; i < rows.size(); i++)
    std::memcpy(static_cast<RowParams*>(&rows[i]), params.data() + i * sizeof(RowParams),
                sizeof(RowParams));
  AdjustmentReader reader;
  for (const auto [index, adjustment] : adjustments)
    reader.read(adjustment, rows.at(nb::cast<size_t>(index)));
  // One row takes less time than winning the GIL back might.
  std::optional<nb::gil_scoped_release> unlocked;
  if (rows.size() > 1) unlocked.emplace();
  sample(machine, matrix_of(logits), rows, matrix_of(table));
}

nb::dict take_profile(Machine& machine) {
  const std::lock_guard lock(machine.running);
  nb::dict seconds;
  for (int stage = 0; stage < kStages; stage++)
    seconds[kStageNames[stage]] = machine.seconds[stage];
  machine.seconds = {};
  machine.profiling = true;
  return seconds;
}

void bind_lora(nb::module_& m) {
  using Part = std::optional<std::tuple<AnyMatrix, AnyMatrix, float>>;
  const auto select = [](LoraBank& bank, const std::optional<Ints>& slots) {
    bank.select(slots ? span_of(*slots) : std::span<const int32_t>());
  };
  nb::class_<LoraBank>(m, "LoraBank")
      .def(nb::init<const Machine&, Format, int>())
      .def("select", select, "slots"_a.none());
  nb::class_<LoraSlots>(m, "LoraSlots")
      .def(nb::init<std::shared_ptr<LoraBank>, int, std::vector<int>, bool>())
      .def("load", [](LoraSlots& slots, int slot, const std::vector<Part>& given) {
        std::vector<std::optional<LowRank>> parts(given.size());
        for (size_t i = 0; i < given.size(); i++) {
          if (!given[i]) continue;
          const auto& [a, b, scale] = *given[i];
          parts[i] = LowRank{dense_of(a), dense_of(b), scale};
        }
        const nb::gil_scoped_release unlocked;
        slots.load(slot, parts);
      });
}

void bind_data(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("float32", kFloat32)
      .value("bfloat16", kBfloat16)
      .value("int8", kInt8)
      .value("mxfp4", kMxfp4)
      .value("integer_slabs", kIntegerSlabs)
      .value("widened_slabs", kWidenedSlabs);
  nb::enum_<Epilogue>(m, "Epilogue")
      .value("none", kStore)
      .value("silu", kSiluGate)
      .value("gelu_tanh", kGeluGate)
      .value("clamped_swiglu", kClampedGate)
      .value("softcapped_swiglu", kSoftcappedGate);
  nb::class_<Weights>(m, "Weights").def("embed", embed, "ids"_a, "scale"_a, "result"_a.noconvert());
  nb::class_<LayerShape>(m, "LayerShape")
      .def(nb::init<int, int, bool>())
      .def("token_bytes", &LayerShape::token_bytes);
  nb::class_<LayerPlace>(m, "LayerPlace").def(nb::init<LayerShape, size_t>());
  nb::class_<Cache>(m, "Cache")
      .def("__init__",
           [](Cache* self, const Machine& machine, Format format, std::vector<LayerPlace> layers,
              size_t token_bytes, int blocks, int block_size) {
             new (self)
                 Cache(machine.kernels, format, std::move(layers), token_bytes, blocks, block_size);
           })
      .def("copy_block", &Cache::copy_block)
      .def("copy_slot", &Cache::copy_slot)
      .def(
          "view",
          [](const Cache& cache) {
            return nb::ndarray<nb::numpy, uint8_t>(cache.data(),
                                                   {size_t(cache.blocks), cache.block_bytes},
                                                   nb::handle(), {int64_t(cache.block_stride), 1});
          },
          nb::rv_policy::reference_internal);
  nb::class_<Batch>(m, "Batch")
      .def("set_image_places",
           [](Batch& self, const Ints& places) { self.set_image_places(span_of(places)); })
      .def("set_states", [](Batch& self, const Ints& slots,
                            const Ints& saves) { self.set_states(span_of(slots), span_of(saves)); })
      .def("__init__", [](Batch* self, const Ints& positions, const Ints& rotary, const Ints& slots,
                          const Ints& starts, const Array<const int32_t, 2>& tables,
                          const Ints& sinks, const Ints& windows, const Ints& dropped) {
        new (self) Batch({span_of(positions), span_of(rotary), span_of(slots), span_of(starts),
                          span_of(tables), span_of(sinks), span_of(windows), span_of(dropped),
                          tables.shape(1)});
      });
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a daemon thread may hold a model to the very end
  m.attr("HAS_OPENMP") = ThreadPool::kHasOpenMp;
  m.attr("PAGE") = kPage;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& set : instruction_sets()) names.push_back(set.name);
    return names;
  });
  bind_data(m);
  bind_slabs(m);
  bind_lora(m);
  nb::class_<Machine>(m, "Machine")
      .def(nb::init<const std::string&, int, bool>())
      .def("pack", pack, "format"_a, "parts"_a, "bias"_a.none(), "epilogue"_a)
      .def("sample", sample_rows, "logits"_a, "params"_a, "adjustments"_a, "table"_a.noconvert())
      .def("take_profile", take_profile);
  bind_program(m);
}

}  // namespace headrace
