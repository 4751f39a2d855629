// What the runtime knows of torch. It holds Python objects, and so needs no torch header.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <vector>

namespace pytriton_ops {

struct TensorView {  // DLTensor
  void* data;
  int32_t device_type, device_index, dimensions, dtype;
  int64_t *shape, *strides;
  uint64_t byte_offset;

  uint64_t address() const { return reinterpret_cast<uintptr_t>(data) + byte_offset; }
};

// Reads tensors through DLPack's C exchange API, whose layout is versioned. Python's attribute
// lookups for the same facts would cost more than a launch.
class Tensors {
 public:
  Tensors(const pybind11::object& exchange_api, std::vector<pybind11::type> plain_types,
          pybind11::object is_negated);

  // False if DLPack cannot describe it.
  bool view(PyObject* tensor, TensorView& view) const;
  // Whether it is of a plain type, and its memory holds its values.
  bool is_plain(PyObject* object) const;
  uint64_t address_of(PyObject* tensor) const;

 private:
  int (*view_)(void* object, TensorView* out) = nullptr;
  std::vector<pybind11::type> plain_types_;
  pybind11::object is_negated_;
};

}  // namespace pytriton_ops
