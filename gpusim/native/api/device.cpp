#include "api/device.h"

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "api/entry.h"
#include "machine/allocations.h"

namespace gpusim {
namespace {

// CUDA 13's cudaDeviceProp, with gaps for what is left zero.
struct DeviceProperties {
  char name[256], uuid[16], luid[12];
  size_t memory_bytes, default_shared_bytes;
  int registers_per_block, warp_size;
  size_t pitch;
  int max_threads, max_block[3], max_grid[3];
  size_t constant_bytes;
  int major, minor;
  size_t texture_alignment[2];
  int sm_count, integrated, maps_host_memory, texture_limits[39];
  size_t surface_alignment;
  int concurrent_kernels, ecc, pci_bus, pci_device, pci_domain, tcc, copy_engines;
  int unified_addressing, memory_bus_bits, l2_bytes, persisting_l2_bytes, threads_per_sm;
  int stream_priorities, l1_caches[2];
  size_t shared_bytes_per_sm;
  int registers_per_sm, memory_features[8], cooperative_launch;
  size_t shared_bytes_per_block;
  int host_access[2], blocks_per_sm, access_window;
  size_t reserved_shared_bytes;
  int rest[76];
};
static_assert(sizeof(DeviceProperties) == 1008);

int current_device() { return context_stack().back() ? context_stack().back()->device : 0; }

}  // namespace

Context& primary_context(int device) {
  static Context contexts[kDeviceCount] = {{0}, {1}};
  if (device < 0 || device >= kDeviceCount) fail(kInvalidDevice, "invalid device ordinal ", device);
  return contexts[device];
}

std::vector<Context*>& context_stack() {
  // Never destroyed: torch frees tensors while threads exit.
  thread_local auto& stack = *new std::vector<Context*>{nullptr};
  return stack;
}

Context& current_context() {
  if (!context_stack().back()) fail(kInvalidContext, "this thread has no current context");
  return *context_stack().back();
}

Context& bind_context() {
  Context*& current = context_stack().back();
  if (current == nullptr) current = &primary_context(0);
  current->active = true;
  return *current;
}

// By the numbers of CUdevice_attribute.
int device_attribute(int attribute) {
  const Profile& profile = settings.profile;
  // clang-format off
  switch (attribute) {
    case 1: return kMaxBlockSize[0];
    case 2: case 3: case 4: return kMaxBlockSize[attribute - 2];
    case 5: case 6: case 7: return kMaxGridSize[attribute - 5];
    case 8: return kDefaultSharedBytes;
    case 10: return 32;  // lanes
    case 12: case 82: return kRegistersPerSm;
    case 13: return profile.clock_khz;
    case 16: return profile.sm_count;
    case 36: return profile.memory_clock_khz;
    case 37: return profile.memory_bus_bits;
    case 38: return profile.l2_bytes;
    case 39: return profile.threads_per_sm;
    case 41: case 95: return 1;  // unified addressing, cooperative launch
    case 75: return profile.architecture / 10;
    case 76: return profile.architecture % 10;
    case 81: return profile.shared_bytes_per_block + kReservedSharedBytes;
    case 97: return profile.shared_bytes_per_block;
    case 106: return profile.blocks_per_sm;
    case 111: return kReservedSharedBytes;
    default: return 0;  // a feature that is absent
  }
  // clang-format on
}

// The driver API.

EXPORT Status cuInit(unsigned) { return kSuccess; }
EXPORT Status cuDriverGetVersion(int* version) { return *version = kCudaVersion, kSuccess; }
EXPORT Status cuDeviceGetCount(int* count) { return *count = kDeviceCount, kSuccess; }
EXPORT Status cuDeviceGet(int* device, int ordinal) {
  return guarded([&] { *device = primary_context(ordinal).device; });
}
EXPORT Status cuDeviceGetAttribute(int* value, int attribute, int device) {
  return guarded([&] { primary_context(device), *value = device_attribute(attribute); });
}
EXPORT Status cuDevicePrimaryCtxRetain(Context** context, int device) {
  return guarded([&] { (*context = &primary_context(device))->active = true; });
}
EXPORT Status cuDevicePrimaryCtxRelease_v2(int) { return kSuccess; }
EXPORT Status cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return guarded([&] { *flags = 0, *active = primary_context(device).active; });
}
EXPORT Status cuCtxGetCurrent(Context** context) {
  return *context = context_stack().back(), kSuccess;
}
EXPORT Status cuCtxSetCurrent(Context* context) {
  return context_stack().back() = context, kSuccess;
}
EXPORT Status cuCtxPushCurrent_v2(Context* context) {
  return context_stack().push_back(context), kSuccess;
}
EXPORT Status cuCtxPopCurrent_v2(Context** context) {
  return guarded([&] {
    Context* popped = &current_context();
    if (context) *context = popped;
    context_stack().pop_back();
    if (context_stack().empty()) context_stack().push_back(nullptr);
  });
}
EXPORT Status cuCtxGetDevice(int* device) {
  return guarded([&] { *device = current_context().device; });
}
EXPORT Status cuCtxGetLimit(size_t* value, int) { return *value = 0, kSuccess; }
EXPORT Status cuCtxSetLimit(int, size_t) { return kSuccess; }

// The runtime API.

EXPORT Status cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
EXPORT Status cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }
EXPORT Status cudaGetDevice(int* device) { return *device = current_device(), kSuccess; }
EXPORT Status cudaSetDevice(int device) {
  return guarded([&] { context_stack().back() = &primary_context(device), bind_context(); });
}
EXPORT Status cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);
}
EXPORT Status cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, kSuccess; }
EXPORT Status cudaMemGetInfo(size_t* free, size_t* total) {
  return guarded([&] {
    *total = settings.profile.memory_bytes();
    *free = *total - std::min(*total, memory_use(bind_context().device).live_bytes);
  });
}
EXPORT Status cudaGetDeviceProperties(DeviceProperties* properties, int device) {
  const Profile& profile = settings.profile;
  *properties = {
      .memory_bytes = settings.profile.memory_bytes(),
      .default_shared_bytes = kDefaultSharedBytes,
      .registers_per_block = kRegistersPerSm,
      .warp_size = 32,
      .max_threads = kMaxBlockSize[0],
      .major = profile.architecture / 10,
      .minor = profile.architecture % 10,
      .sm_count = profile.sm_count,
      .pci_bus = device,
      .unified_addressing = 1,
      .memory_bus_bits = profile.memory_bus_bits,
      .l2_bytes = profile.l2_bytes,
      .threads_per_sm = profile.threads_per_sm,
      .shared_bytes_per_sm = size_t(profile.shared_bytes_per_block + kReservedSharedBytes),
      .registers_per_sm = kRegistersPerSm,
      .cooperative_launch = 1,
      .shared_bytes_per_block = size_t(profile.shared_bytes_per_block),
      .blocks_per_sm = profile.blocks_per_sm,
      .reserved_shared_bytes = kReservedSharedBytes,
  };
  std::strcpy(properties->name, profile.name);
  properties->uuid[15] = device;
  std::ranges::copy(kMaxBlockSize, properties->max_block);
  std::ranges::copy(kMaxGridSize, properties->max_grid);
  return guarded([&] { primary_context(device); });
}

}  // namespace gpusim
