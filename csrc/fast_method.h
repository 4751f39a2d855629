// Calls between Python and C++ that every launch makes. pybind11's own dispatch would build a tuple
// and try overloads each time.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>

namespace pytriton_ops {

// Calls a Python function without building a tuple.
inline pybind11::object call(pybind11::handle function, PyObject* const* arguments = nullptr,
                             size_t count = 0) {
  PyObject* result = PyObject_Vectorcall(function.ptr(), arguments, count, nullptr);
  if (!result) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

// A Python callable that takes positional arguments, and keeps `self` alive.
template <class Self, auto kMethod>
pybind11::object bound(const pybind11::object& self) {
  static constexpr auto entry = [](PyObject* owner, PyObject* const* arguments,
                                   Py_ssize_t count) -> PyObject* {
    try {
      auto* target = static_cast<Self*>(PyCapsule_GetPointer(PyTuple_GET_ITEM(owner, 0), nullptr));
      return (target->*kMethod)(arguments, count).release().ptr();
    } catch (pybind11::error_already_set& error) {
      error.restore();
    } catch (const std::invalid_argument& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef definition = {
      "call", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+entry)), METH_FASTCALL,
      nullptr};
  const auto owner = pybind11::make_tuple(pybind11::capsule(self.cast<Self*>()), self);
  PyObject* function = PyCFunction_New(&definition, owner.ptr());
  if (!function) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(function);
}

}  // namespace pytriton_ops
