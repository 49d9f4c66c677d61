// numpy's arrays, as the Python module takes them.
#pragma once

#include <nanobind/ndarray.h>

#include <span>

namespace headrace {

namespace nb = nanobind;

template <class T, int kDimensions = 1>
using Array = nb::ndarray<T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using Ints = Array<const int32_t>;
using Floats = Array<const float>;

template <class T, class... Traits>
std::span<T> span_of(const nb::ndarray<T, Traits...>& array) {
  return {array.data(), array.size()};
}

}  // namespace headrace
