// Green contexts: a device's primary context with some of its SMs, and a default stream of its own.
#include <algorithm>

#include "api/device.h"
#include "api/entry.h"
#include "api/streams.h"

namespace gpusim {
namespace {

constexpr int kSmResource = 1;
constexpr unsigned kWithDefaultStream = 1, kNonBlocking = 1;

// CUdevResource. Where the driver keeps private data, this keeps the device.
struct Resource {
  int type;
  int device;
  char padding[88];
  unsigned sm_count, min_partition, alignment;
  char oversize[36];
};
static_assert(sizeof(Resource) == 144);

Resource sms(int device, unsigned count) {
  const bool is_hopper_or_later = settings.profile.architecture >= 90;
  return {
      kSmResource, device, {}, count, is_hopper_or_later ? 8u : 4u, is_hopper_or_later ? 8u : 2u};
}

}  // namespace

EXPORT Status cuDeviceGetDevResource(int device, Resource* resource, int type) {
  return guarded([&] {
    if (type != kSmResource) fail(kNotSupported, "only resources of SMs are simulated");
    *resource = sms(primary_context(device).device, settings.profile.sm_count);
  });
}

EXPORT Status cuDevSmResourceSplitByCount(Resource* groups, unsigned* group_count,
                                          const Resource* whole, Resource* remaining,
                                          unsigned flags, unsigned min_count) {
  return guarded([&] {
    if (flags != 0) fail(kNotSupported, "flags for splitting SMs are not simulated");
    if (min_count > whole->sm_count) fail(kInvalidValue, min_count, " SMs of ", whole->sm_count);
    const unsigned step = whole->alignment;
    const unsigned size = (std::max(min_count, whole->min_partition) + step - 1) / step * step;
    const unsigned possible = whole->sm_count / size;
    *group_count = groups ? std::min(*group_count, possible) : possible;
    if (groups) std::fill_n(groups, *group_count, sms(whole->device, size));
    if (remaining) *remaining = sms(whole->device, whole->sm_count - *group_count * size);
  });
}

EXPORT Status cuDevResourceGenerateDesc(Resource** descriptor, const Resource* resources,
                                        unsigned count) {
  return guarded([&] {
    if (count != 1) fail(kNotSupported, "only descriptors of one resource are simulated");
    *descriptor = new Resource(*resources);
  });
}

EXPORT Status cuGreenCtxCreate(Context** green, const Resource* descriptor, int device,
                               unsigned flags) {
  return guarded([&] {
    if (flags != kWithDefaultStream) fail(kInvalidValue, "CU_GREEN_CTX_DEFAULT_STREAM is required");
    if (descriptor->device != device) fail(kInvalidValue, "the SMs are another device's");
    primary_context(device).active = true;
    *green = new Context{device, true, new Stream{device, int(descriptor->sm_count), true}};
  });
}

// A context is never freed, since a graph may still hold its stream.
EXPORT Status cuGreenCtxDestroy(Context*) { return kSuccess; }

EXPORT Status cuCtxFromGreenCtx(Context** context, Context* green) {
  return *context = green, kSuccess;
}

EXPORT Status cuGreenCtxStreamCreate(Stream** stream, Context* green, unsigned flags, int) {
  return guarded([&] {
    if (flags != kNonBlocking) fail(kInvalidValue, "CU_STREAM_NON_BLOCKING is required");
    *stream = new Stream{green->device, green->green_stream->green_sms};
  });
}

}  // namespace gpusim
