#pragma once

#include <optional>
#include <tuple>
#include <variant>

#include "launcher.h"
#include "tensors.h"

namespace pytriton_ops {

// A plan's allocations, launches and collectives, run in one call from Python.
//
// Steps find their values in slots. The call's arguments fill the first, and each host step adds
// one.
class PreparedCall {
 public:
  enum class Reading { kAddress, kFloat, kInteger };
  using Read = std::tuple<size_t, size_t, Reading>;  // into this word, from this slot

  // `on_device(device_index, function, *arguments)` calls a function with that device current.
  PreparedCall(const Tensors& tensors, int device_index, size_t argument_count,
               pybind11::object current_device, pybind11::object current_stream,
               pybind11::object on_device);

  void add_host_step(pybind11::object function, std::vector<size_t> slots);
  void add_launch(Launcher launcher, std::vector<uint64_t> words, std::vector<Read> reads);
  void set_results(std::vector<std::optional<size_t>> slots);

  // Returns the tuple of results.
  pybind11::object run(PyObject* const* arguments, size_t count);

  // For tests. Unless it is None, the observer is called with the name of each kernel launched.
  static void observe_launches(pybind11::object observer);

 private:
  static constexpr size_t kMaxSlots = 64;

  struct HostStep {
    pybind11::object function;
    std::vector<size_t> slots;
  };
  struct LaunchStep {
    Launcher launcher;
    std::vector<uint64_t> words;
    std::vector<Read> reads;
  };

  void check_slot(size_t slot) const;
  uint64_t read(PyObject* value, Reading reading) const;
  void launch(const LaunchStep& step, PyObject* const* slots, Stream stream) const;

  const Tensors& tensors_;
  pybind11::int_ device_index_;
  size_t argument_count_, slot_count_;
  pybind11::object current_device_, current_stream_, on_device_;
  std::vector<std::variant<HostStep, LaunchStep>> steps_;
  std::vector<std::optional<size_t>> results_;
};

}  // namespace pytriton_ops
