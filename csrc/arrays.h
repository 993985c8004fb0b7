// The arrays that Python passes in. They are views of its memory, not copies.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>

namespace saguaro {

template <typename T, int Dimensions>
using Array = nanobind::ndarray<T, nanobind::ndim<Dimensions>, nanobind::c_contig, nanobind::device::cpu>;
using Vector = Array<const float, 1>;
using Indices = Array<const int32_t, 1>;
using Logits = nanobind::ndarray<const float, nanobind::ndim<2>, nanobind::device::cpu>;  // rows may be strided
using WritableLogits = nanobind::ndarray<float, nanobind::ndim<2>, nanobind::device::cpu>;

}  // namespace saguaro
