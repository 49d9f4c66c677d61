#include "slab_module.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "check.h"
#include "slab_weights.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace headrace {
namespace {

template <class T>
using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Reads the Part of slabs.py, and keeps the arrays that it points into.
class PartReader {
 public:
  SlabPart read(nb::handle from) {
    const auto number = [&](const char* name) { return nb::cast<int>(from.attr(name)); };
    const bool halves = nb::cast<bool>(from.attr("halves"));
    return {.code = nb::cast<Code>(from.attr("code")),
            .columns = number("columns"),
            .first_input = number("first_input"),
            .codes = bits(from.attr("codes")).value(),
            .high = bits(from.attr("high")),
            .group = number("group"),
            .span = number("span"),
            .halves = halves,
            .scales = scales(from.attr("scales"), halves),
            .mins = scales(from.attr("mins"), halves),
            .zero = nb::cast<float>(from.attr("zero")),
            .zeros = table(from.attr("zeros"), 2, 1),
            .level_offset = nb::cast<float>(from.attr("level_offset")),
            .step = nb::cast<float>(from.attr("step")),
            .codebook = codebook(from.attr("codebook")),
            .high_indices = table(from.attr("high_indices"), 2, 1)};
  }

 private:
  std::optional<Strided> table(const nb::object& object, size_t dimensions, size_t itemsize) {
    if (object.is_none()) return {};
    const auto& array = held_.emplace_back(nb::cast<Array>(object));
    require(array.ndim() == dimensions && array.itemsize() == itemsize,
            "a part of a quantized weight has the wrong type");
    for (size_t i = 0; i < dimensions; i++)
      require(array.shape(i) < 1 << 28, "a weight is too large");
    return Strided{static_cast<const char*>(array.data()), ptrdiff_t(array.stride(0) * itemsize),
                   ptrdiff_t(array.stride(1) * itemsize), int(array.shape(0)), int(array.shape(1))};
  }

  std::optional<Bits> bits(const nb::object& object) {
    if (object.is_none()) return {};
    const Strided blocks = table(object[0], 3, 1).value();
    const int bytes = int(held_.back().shape(2));
    require(bytes == 1 || held_.back().stride(2) == 1, "a block of codes must be contiguous");
    return Bits{blocks, bytes, nb::cast<int>(object[1]), nb::cast<int>(object[2])};
  }

  std::optional<Scales> scales(const nb::object& object, bool halves) {
    if (object.is_none()) return {};
    return Scales{table(object[0], 2, halves ? 2 : 4).value(), table(object[1], 2, 1)};
  }

  static const Codebook* codebook(const nb::object& object) {
    if (object.is_none()) return nullptr;
    const auto values = nb::cast<Vector<uint8_t>>(object[0]);
    const auto grid = nb::cast<Vector<uint32_t>>(object[1]);
    return share_codebook({values.data(), values.size()}, {grid.data(), grid.size()});
  }

  using Array = nb::ndarray<nb::ro, nb::device::cpu>;
  std::vector<Array> held_;
};

std::shared_ptr<Weights> pack_slabs(Machine& machine, Format format,
                                    const std::vector<nb::list>& parts, int inputs,
                                    const Vector<int32_t>& order, const Vector<float>& bias,
                                    Epilogue epilogue) {
  require(!parts.empty(), "there is no weight to pack");
  PartReader reader;
  std::vector<SlabWeights::Stack> stacks(parts.size());
  for (size_t i = 0; i < parts.size(); i++)
    for (const nb::handle part : parts[i]) stacks[i].push_back(reader.read(part));
  auto weights = std::make_shared<SlabWeights>(
      machine, format, stacks, inputs, std::vector<int>(order.data(), order.data() + order.size()),
      std::span(bias.data(), bias.size()), epilogue);
  const nb::gil_scoped_release unlocked;
  weights->fill(stacks, machine.pool);
  return weights;
}

}  // namespace

void bind_slabs(nb::module_& m) {
  nb::enum_<Code>(m, "Code")
      .value("bits4", kBits4)
      .value("bits5", kBits5)
      .value("bits6", kBits6)
      .value("bits8", kBits8)
      .value("bits2", kBits2)
      .value("bits3", kBits3)
      .value("codebook5", kCodebook5)
      .value("codebook8", kCodebook8)
      .value("grid4", kGrid4)
      .value("grid8", kGrid8)
      .value("fp8", kFp8)
      .value("bfloat16", kPlainBfloat16)
      .value("float32", kPlainFloat32);
  m.def("pack_slabs", pack_slabs);
}

}  // namespace headrace
