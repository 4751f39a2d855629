// Programmatic dependent launch: from sm_90 on, a kernel's launch overlaps the end of the one
// before it. Older devices keep plain stream order, and these do nothing.
#pragma once

#include "common/types.cuh"

// Lets the next kernel start. It makes no write visible: only the wait below does.
DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns once the previous kernel has ended and its writes are visible. Never read those through
// a `const __restrict__` pointer: that gives ld.global.nc, which may be moved above this wait.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The start of a kernel that overlaps both of its neighbours in the stream, where kOverlaps is set.
template <bool kOverlaps>
DEVICE void wait_then_launch_dependents() {
  if constexpr (kOverlaps) {
    wait_for_previous_kernel();
    launch_dependents();
  }
}
