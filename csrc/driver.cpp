#include "driver.h"

namespace pytriton_ops {
namespace {

Context current_context() {
  const Driver& driver = Driver::get();
  Context current = nullptr;
  driver.check(driver.get_context(&current), "reading the current context");
  return current;
}

int current_device() {
  const Driver& driver = Driver::get();
  int device = 0;
  driver.check(driver.get_context_device(&device), "reading the current context's device");
  return device;
}

}  // namespace

const Driver& Driver::get() {
  static const Driver driver = [] {
    Driver opened;
    opened.check(opened.init(0), "initialising the CUDA driver");
    return opened;
  }();
  return driver;
}

void Driver::fail(Status status, const std::string& action) const {
  const char* name = nullptr;
  const char* description = nullptr;
  get_error_name(status, &name);
  get_error_string(status, &description);
  throw std::runtime_error(action + " failed with " + (name ? name : std::to_string(status)) +
                           ": " + (description ? description : "no description"));
}

ContextScope::ContextScope(Context context) {
  if (current_context() != context) push(context);
}

ContextScope::ContextScope(Context primary, int device) {
  const Context current = current_context();
  if (current != primary && (current == nullptr || current_device() != device)) push(primary);
}

void ContextScope::push(Context context) {
  const Driver& driver = Driver::get();
  driver.check(driver.push_context(context), "switching to the tensor's device");
  pushed_ = true;
}

ContextScope::~ContextScope() {
  Context popped = nullptr;
  if (pushed_) Driver::get().pop_context(&popped);
}

int driver_version() {
  const Driver& driver = Driver::get();
  int version = 0;
  driver.check(driver.get_version(&version), "reading the driver's version");
  return version;
}

int device_handle(int device_index) {
  const Driver& driver = Driver::get();
  int device = 0;
  driver.check(driver.get_device(&device, device_index), "finding the device");
  return device;
}

int device_attribute(int device_index, int attribute) {
  const Driver& driver = Driver::get();
  int value = 0;
  driver.check(driver.get_device_attribute(&value, attribute, device_handle(device_index)),
               "reading a device attribute");
  return value;
}

Context primary_context(int device_index) {
  const Driver& driver = Driver::get();
  Context context = nullptr;
  driver.check(driver.retain_primary_context(&context, device_handle(device_index)),
               "opening the device's context");
  return context;
}

}  // namespace pytriton_ops
