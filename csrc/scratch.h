#pragma once

#include <cstddef>
#include <memory>

namespace pytriton_ops {

// An array of any length for one call. A short one lies on the stack, and so costs no allocation.
template <class T, size_t kOnStack = 64>
class Scratch {
 public:
  explicit Scratch(size_t length) : on_heap_(length > kOnStack ? new T[length] : nullptr) {}
  Scratch(const Scratch&) = delete;

  T* data() { return data_; }
  T& operator[](size_t index) { return data_[index]; }

 private:
  T on_stack_[kOnStack];
  const std::unique_ptr<T[]> on_heap_;
  T* const data_ = on_heap_ ? on_heap_.get() : on_stack_;
};

}  // namespace pytriton_ops
