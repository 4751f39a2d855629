#include "instructions/address.h"

#include <algorithm>

#include "fault.h"
#include "instructions/lanewise.h"

namespace gpusim {
namespace {

const char* verb(Access access) { return access == Access::kRead ? "reads" : "writes"; }

const Allocation& look_up(Warp& warp, int lane, uint64_t address, uint32_t bytes, Access access) {
  const Allocation* found = find_allocation(address);
  if (found == nullptr || !found->holds(address, bytes)) {
    fail(kIllegalAddress, "out of bounds: lane ", lane, " ", verb(access), " ", bytes, " bytes at ",
         describe_address(address));
  }
  if (found->device != warp.grid->module.device && found->device != kPinnedHost) {
    fail(kIllegalAddress, "wrong device: a kernel on device ", warp.grid->module.device, " ",
         verb(access), " memory of device ", found->device);
  }
  return warp.grid->last_allocation = *found;
}

void check_global(Warp& warp, const Lanes<uint64_t>& addresses, uint32_t bytes, Mask lanes,
                  Access access) {
  if (lanes & ~warp.may_touch_global) {
    fail(kLaunchFailed, "missing wait: a dependent launch ", verb(access),
         " global memory before griddepcontrol.wait");
  }
  Allocation allocation = warp.grid->last_allocation;
  for_each_lane(lanes, [&](int lane) {
    if (allocation.holds(addresses[lane], bytes)) return;
    allocation = look_up(warp, lane, addresses[lane], bytes, access);
  });
  if (!warp.grid->counting) return;
  Counters& counters = warp.grid->counters;
  Traffic& traffic = access == Access::kRead ? counters.reads : counters.writes;
  for_each_lane(lanes, [&](int lane) { traffic.add(addresses[lane], bytes, counters.cache); });
}

// Shared memory serves 128 bytes a pass, so wide accesses go by half or quarter warps. Within
// each, a bank needs a pass for every distinct word asked of it.
void count_bank_conflicts(Warp& warp, const Targets& targets, uint32_t bytes) {
  const int group = kLanes / std::max(bytes / 4, 1u);
  for (int first = 0; first < kLanes; first += group) {
    uint32_t words[32][kLanes];
    int counts[32] = {}, passes = 1;
    for_each_lane(targets.shared & kAllLanes >> (kLanes - group) << first, [&](int lane) {
      const uint32_t word = shared_offset(warp, targets.host[lane]) / 4, bank = word % 32;
      if (std::count(words[bank], words[bank] + counts[bank], word)) return;
      words[bank][counts[bank]++] = word;
      passes = std::max(passes, counts[bank]);
    });
    warp.grid->counters.bank_conflicts += passes - 1;
  }
}

char* within(char* base, uint64_t size, uint64_t offset, uint32_t bytes, int lane,
             const char* space) {
  if (offset >= size || offset + bytes > size) {
    fail(kIllegalAddress, "out of bounds: lane ", lane, " accesses ", bytes, " bytes at offset ",
         int32_t(offset), " of ", size, " bytes of ", space);
  }
  return base + offset;
}

}  // namespace

char* local_address(Warp& warp, int lane, uint64_t offset, uint32_t bytes) {
  const size_t size = warp.local_memory.size() / kLanes;
  return within(warp.local_memory.data() + lane * size, size, offset, bytes, lane, "local memory");
}

Targets resolve(Warp& warp, Space space, const Operand& address, uint32_t bytes, Mask lanes,
                Access access) {
  const int64_t offset = address.offset;
  const Lanes<uint64_t> addresses =
      address.wide && space != Space::kShared
          ? map_lanes([=](uint64_t base) { return base + offset; }, warp.read<uint64_t>(address))
          : map_lanes([=](uint32_t base) -> uint64_t { return uint32_t(base + offset); },
                      warp.read<uint32_t>(address));
  Mask misaligned = 0;
  for (int i = 0; i < kLanes; ++i)
    misaligned |= Mask((uint32_t(addresses[i]) & (bytes - 1)) != 0) << i;
  if (misaligned & lanes) {
    const int lane = std::countr_zero(misaligned & lanes);
    fail(kMisalignedAddress, "misaligned address: lane ", lane, " ", verb(access), " ", bytes,
         " bytes at an address that is ", addresses[lane] % bytes, " modulo ", bytes);
  }

  Targets targets;
  targets.host = map_lanes([](uint64_t a) { return reinterpret_cast<char*>(a); }, addresses);
  if (space == Space::kGlobal) {
    targets.global = lanes;
  } else {
    SharedMemory& shared = warp.block->shared;
    auto& parameters = const_cast<std::string&>(warp.grid->launch.parameters);
    for_each_lane(lanes, [&](int lane) {
      const Space actual = space == Space::kGeneric ? Space(addresses[lane] >> 56) : space;
      const uint64_t at = addresses[lane] - (space == Space::kGeneric ? window_of(actual) : 0);
      char*& host = targets.host[lane];
      if (actual == Space::kShared) {
        host = within(shared.at(0), shared.size(), at, bytes, lane, "shared memory");
        targets.shared |= 1u << lane;
      } else if (actual == Space::kLocal) {
        host = local_address(warp, lane, at, bytes);
      } else if (actual == Space::kParameter && access == Access::kRead) {
        host = within(parameters.data(), parameters.size(), at, bytes, lane, "parameters");
      } else {
        targets.global |= 1u << lane;
      }
    });
  }
  if (targets.global) check_global(warp, addresses, bytes, targets.global, access);
  if (targets.shared && warp.grid->counting) count_bank_conflicts(warp, targets, bytes);
  return targets;
}

bool take_cache_hints(Statement& statement) {
  const bool has_policy = statement.take("L2::cache_hint");
  statement.take_any({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  std::erase_if(statement.modifiers, [](std::string_view modifier) {
    return modifier.starts_with("L1::") || modifier.starts_with("L2::");
  });
  return has_policy;
}

bool take_memory_order(Statement& statement) {
  statement.take_any({"weak", "cta", "gpu", "sys"});
  return !statement.take_any({"volatile", "relaxed", "acquire", "release", "acq_rel", "sc"})
              .empty();
}

}  // namespace gpusim
