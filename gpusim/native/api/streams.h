// Streams do their work at once, unless they are capturing a graph.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace gpusim {

struct Stream;

struct Node {
  std::function<void(Stream&)> work;
  bool calls_python = false;  // so it must run without the lock
};
using Graph = std::vector<Node>;

struct Capture;

struct Stream {
  int device = 0;
  int green_sms = 0;  // those of its green context, if it has one
  bool is_default = false;
  std::shared_ptr<Capture> capture;
};

// What a handle stands for: null is the current context's default stream.
Stream& stream_of(Stream* handle);
uint64_t handle_of(const Stream& stream);

// Fails if another stream is capturing.
bool is_capturing(Stream& stream);
void enqueue(Stream& stream, Node node);
void synchronise(Stream& stream);
// For the calls that CUDA refuses during a capture unless the thread's capture mode is relaxed.
void refuse_during_capture(const char* what);

inline uint64_t synchronisation_count = 0;

}  // namespace gpusim
