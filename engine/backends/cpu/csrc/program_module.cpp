#include "program_module.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "check.h"
#include "operations.h"

using namespace nanobind::literals;

namespace headrace {
namespace {

using StridedRows = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;

Matrix matrix_of(const StridedRows& array) {
  const size_t rows = array.shape(0), width = array.shape(1);
  require(array.size() == 0 || ((width == 1 || array.stride(1) == 1) &&
                                (rows == 1 || array.stride(0) >= int64_t(width))),
          "a tensor's rows must be contiguous, and must not overlap");
  return {array.data(), rows, width, ptrdiff_t(array.stride(0))};
}

void run(Program& program, const std::vector<StridedRows>& arrays, const Batches& batches) {
  std::vector<Matrix> matrices;
  for (const auto& array : arrays) matrices.push_back(matrix_of(array));
  const nb::gil_scoped_release unlocked;
  program.run(matrices, batches);
}

// Gives `Layer` a constructor from its fields in order. It keeps a copy of each array.
template <class Layer, class... Fields>
void bind_layer(nb::module_& m, const char* name) {
  nb::class_<Layer>(m, name).def("__init__", [](Layer* self, Fields... fields) {
    const auto kept = []<class Field>(Field& field) {
      if constexpr (std::is_same_v<Field, Floats>)
        return std::vector<float>(field.data(), field.data() + field.size());
      else
        return std::move(field);
    };
    new (self) Layer{kept(fields)...};
  });
}

void bind_layers(nb::module_& m) {
  nb::enum_<Activation>(m, "Activation")
      .value("silu", kSilu)
      .value("gelu_tanh", kGeluTanh)
      .value("sigmoid", kSigmoid)
      .value("relu2", kRelu2)
      .value("tanh", kTanh);
  using List = std::shared_ptr<const WeightList>;
  nb::class_<WeightList>(m, "WeightList").def(nb::init<std::vector<SharedWeights>>());
  nb::class_<Experts>(m, "Experts")
      .def(nb::init<List, List, std::optional<Activation>>(), "up"_a, "down"_a, "ungated"_a.none());
  bind_layer<Norm, Floats, float>(m, "Norm");
  bind_layer<Clip, int, float, Floats, float, int>(m, "Clip");
  bind_layer<DepthQueries, Floats, float>(m, "DepthQueries");
  bind_layer<Router, int, bool, bool, float, int, int, Floats, Floats>(m, "Router");
  bind_layer<Attention, int, int, int, float, int, Norm, Norm, Floats, bool>(m, "Attention");
  bind_layer<RelativeBias, int, Floats>(m, "RelativeBias");
  bind_layer<LatentHeads, int, int, int, float>(m, "LatentHeads");
  bind_layer<CacheLayer, std::shared_ptr<const Cache>, int, int>(m, "CacheLayer");
  bind_layer<Convolution, int, Floats, Floats, bool>(m, "Convolution");
  bind_layer<SelectiveScan, int, int, int, int, Floats, Floats, Floats, float, float>(
      m, "SelectiveScan");
  bind_layer<GatedDelta, int, int, int, int, Convolution, Floats, Floats, Norm, Activation>(
      m, "GatedDelta");
  bind_layer<Indexer, int, int, int, int, Norm, Norm>(m, "Indexer");
}

}  // namespace

void bind_program(nb::module_& m) {
  namespace op = operations;
  bind_layers(m);
  m.attr("NO_VALUE") = kNoValue;
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Machine>>())
      .def("input", &Program::input)
      .def("columns", &Program::columns)
      .def("width", &Program::width)
      .def("finish", &Program::finish)
      .def("run", run, "arrays"_a.noconvert(), "batches"_a)
      .def("concat", op::concat)
      .def("add", op::add)
      .def("multiply", op::multiply)
      .def("scale", op::scale)
      .def("activate", op::activate)
      .def("norm", op::norm)
      .def("turns", op::turns)
      .def("scale_by_position", op::scale_by_position)
      .def("clip", op::clip)
      .def("linear", op::linear, "x"_a, "weights"_a, "lora"_a.none(), "onto"_a)
      .def("grouped_linear", op::grouped_linear)
      .def("route", op::route)
      .def("mix_experts", op::mix_experts)
      .def("store", op::store)
      .def("attend", op::attend)
      .def("attend_relative", op::attend_relative)
      .def("store_latent", op::store_latent)
      .def("attend_latent", op::attend_latent)
      .def("store_index", op::store_index)
      .def("choose_groups", op::choose_groups)
      .def("attend_groups", op::attend_groups)
      .def("mix_streams", op::mix_streams)
      .def("add_to_streams", op::add_to_streams)
      .def("mix_depths", op::mix_depths)
      .def("gate_by_match", op::gate_by_match)
      // The program keeps the states alive.
      .def(
          "convolve",
          [](Program& self, int x, int taps, Convolution convolution, const StridedRows& states) {
            return op::convolve(self, x, taps, std::move(convolution), matrix_of(states));
          },
          "x"_a, "taps"_a, "convolution"_a, "states"_a.noconvert(), nb::keep_alive<1, 5>())
      .def(
          "selective_scan",
          [](Program& self, int x, int steps, SelectiveScan scan, const StridedRows& states) {
            return op::selective_scan(self, x, steps, std::move(scan), matrix_of(states));
          },
          "x"_a, "steps"_a, "scan"_a, "states"_a.noconvert(), nb::keep_alive<1, 5>())
      .def(
          "gated_delta",
          [](Program& self, int x, GatedDelta delta, const StridedRows& states) {
            return op::gated_delta(self, x, std::move(delta), matrix_of(states));
          },
          "x"_a, "delta"_a, "states"_a.noconvert(), nb::keep_alive<1, 4>());
}

}  // namespace headrace
