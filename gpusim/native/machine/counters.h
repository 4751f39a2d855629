// What a launch did. All but the instructions are counted only while something records.
#pragma once

#include <array>
#include <cstdint>
#include <unordered_map>

namespace gpusim {

constexpr uint64_t kSectorBytes = 32;

// L2, as a clock that ticks whenever a sector passes between it and memory. It starts empty.
struct Cache {
  uint32_t sectors = 0;  // how many it holds
  uint32_t now = 0;      // enough for 128 GiB in one launch
};

// Accesses to global memory in one direction.
class Traffic {
 public:
  void add(uint64_t address, uint32_t bytes, Cache& cache) {
    requested_bytes += bytes;
    if (address / kPageBytes != last_page_number_) {
      last_page_number_ = address / kPageBytes;
      last_page_ = &pages_[last_page_number_];
    }
    // An access is aligned, and so lies within one sector.
    uint32_t& last_use = (*last_page_)[address % kPageBytes / kSectorBytes];
    if (last_use == kNever) distinct_bytes += kSectorBytes;
    if (last_use == kNever || cache.now - last_use > cache.sectors) {
      memory_bytes += kSectorBytes;
      ++cache.now;
    }
    last_use = cache.now;
  }

  uint64_t requested_bytes = 0;  // with no cache
  uint64_t memory_bytes = 0;     // with L2
  uint64_t distinct_bytes = 0;   // with an endless cache

 private:
  static constexpr uint32_t kNever = 0;
  static constexpr uint64_t kPageBytes = 1 << 16;
  using Page = std::array<uint32_t, kPageBytes / kSectorBytes>;

  std::unordered_map<uint64_t, Page> pages_;
  uint64_t last_page_number_ = ~uint64_t{0};
  Page* last_page_ = nullptr;
};

struct Counters {
  Cache cache;
  Traffic reads;
  Traffic writes;
  uint64_t warp_instructions = 0;
  uint64_t thread_instructions = 0;
  uint64_t bank_conflicts = 0;
  uint64_t peak_load_bytes_in_flight = 0;  // of one block
};

}  // namespace gpusim
