#include "tensors.h"

#include <algorithm>

#include "fast_method.h"

namespace py = pybind11;

namespace pytriton_ops {

Tensors::Tensors(const py::object& exchange_api, std::vector<py::type> plain_types,
                 py::object is_negated)
    : plain_types_(std::move(plain_types)), is_negated_(std::move(is_negated)) {
  constexpr char kCapsuleName[] = "dlpack_exchange_api";
  constexpr uint32_t kMajorVersion = 1;
  struct Api {  // the start of DLPackExchangeAPI
    uint32_t major, minor;
    void *older_api, *allocate, *export_owned, *import_owned;
    decltype(view_) view;
  };
  if (!PyCapsule_IsValid(exchange_api.ptr(), kCapsuleName)) return;
  const auto* api = static_cast<const Api*>(PyCapsule_GetPointer(exchange_api.ptr(), kCapsuleName));
  if (api->major == kMajorVersion) view_ = api->view;
}

bool Tensors::view(PyObject* tensor, TensorView& view) const {
  if (view_ && view_(tensor, &view) == 0 && (view.strides || !view.dimensions)) return true;
  PyErr_Clear();
  return false;
}

bool Tensors::is_plain(PyObject* object) const {
  const auto has_type = [&](const py::type& type) { return type.is(py::type::handle_of(object)); };
  TensorView tensor;
  if (std::none_of(plain_types_.begin(), plain_types_.end(), has_type) || !view(object, tensor)) {
    return false;
  }
  const bool is_empty = std::count(tensor.shape, tensor.shape + tensor.dimensions, 0);
  return (tensor.data || is_empty) && call(is_negated_, &object, 1).ptr() == Py_False;
}

uint64_t Tensors::address_of(PyObject* tensor) const {
  TensorView found;
  if (view(tensor, found)) return found.address();
  return py::handle(tensor).attr("data_ptr")().cast<uint64_t>();
}

}  // namespace pytriton_ops
