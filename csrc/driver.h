// The part of the CUDA driver API that we use, declared here so that no toolkit is needed.
#pragma once

#include <cstddef>

#include "shared_library.h"

namespace pytriton_ops {

using Status = int;
using Context = struct OpaqueContext*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using Stream = struct OpaqueStream*;

constexpr int kFunctionMaxDynamicSharedBytes = 8;
constexpr int kLaunchProgrammaticStreamSerialization = 6;
constexpr int kCaptureModeRelaxed = 2;

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};
static_assert(sizeof(LaunchAttribute) == 72 && offsetof(LaunchAttribute, value) == 8);

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};
static_assert(sizeof(LaunchConfig) == 56);

class Driver {
  SharedLibrary library_{"libcuda.so.1"};

 public:
  // Opens and initialises the driver at the first call; throws if there is none.
  static const Driver& get();

  void check(Status status, const char* action) const {
    if (status != 0) fail(status, action);
  }
  [[noreturn]] void fail(Status status, const std::string& action) const;

  Status (*init)(unsigned) = library_.find("cuInit");
  Status (*get_version)(int*) = library_.find("cuDriverGetVersion");
  Status (*get_error_name)(Status, const char**) = library_.find("cuGetErrorName");
  Status (*get_error_string)(Status, const char**) = library_.find("cuGetErrorString");
  Status (*get_device)(int*, int) = library_.find("cuDeviceGet");
  Status (*get_device_attribute)(int*, int, int) = library_.find("cuDeviceGetAttribute");
  Status (*retain_primary_context)(Context*, int) = library_.find("cuDevicePrimaryCtxRetain");
  Status (*get_context)(Context*) = library_.find("cuCtxGetCurrent");
  Status (*get_context_device)(int*) = library_.find("cuCtxGetDevice");
  Status (*push_context)(Context) = library_.find("cuCtxPushCurrent_v2");
  Status (*pop_context)(Context*) = library_.find("cuCtxPopCurrent_v2");
  Status (*exchange_capture_mode)(int*) = library_.find("cuThreadExchangeStreamCaptureMode");
  Status (*load_module)(Module*, const void*) = library_.find("cuModuleLoadData");
  Status (*get_function)(Function*, Module, const char*) = library_.find("cuModuleGetFunction");
  Status (*set_function_attribute)(Function, int, int) = library_.find("cuFuncSetAttribute");
  Status (*launch)(const LaunchConfig*, Function, void**,
                   void**) = library_.find("cuLaunchKernelEx");
};

// Makes a context current for a scope. Autograd's threads may have none, and the caller's current
// device may be another.
class ContextScope {
 public:
  explicit ContextScope(Context context);
  // Leaves any context of `device` current. It may be a green context, which shares the primary
  // context's kernels, but has its own default stream and only some of the SMs.
  ContextScope(Context primary, int device);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  void push(Context context);

  bool pushed_ = false;
};

int driver_version();
int device_handle(int device_index);
int device_attribute(int device_index, int attribute);
Context primary_context(int device_index);

}  // namespace pytriton_ops
