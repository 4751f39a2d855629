#include "api/streams.h"

#include <chrono>
#include <map>
#include <thread>
#include <utility>

#include "api/device.h"
#include "api/entry.h"

namespace gpusim {

struct Capture {
  uint64_t id;
  Stream* origin;
  int mode;
  std::thread::id thread = std::this_thread::get_id();
  Graph* graph = new Graph;
  bool invalidated = false;
};

namespace {

enum CaptureMode { kGlobal, kThreadLocal, kRelaxed };

struct Event {
  std::chrono::steady_clock::time_point time;
  std::weak_ptr<Capture> capture;
  std::map<Stream*, size_t> follows;  // in a capture, the work of each stream that it comes after
};

Stream default_streams[kDeviceCount] = {{.device = 0, .is_default = true},
                                        {.device = 1, .is_default = true}};
std::shared_ptr<Capture> open_capture;  // one at a time
// For each stream in the capture, the work of each stream that it comes after.
std::map<Stream*, std::map<Stream*, size_t>> capture_order;
thread_local int capture_mode = kGlobal;

[[noreturn]] void invalidate_capture(const char* what) {
  open_capture->invalidated = true;
  fail(kCaptureUnsupported, what, " is not permitted while a stream is capturing");
}

Graph* end_capture(Stream& stream) {
  if (!stream.capture || stream.capture->origin != &stream) {
    fail(kIllegalState, "this stream did not begin a capture");
  }
  const auto capture = std::exchange(open_capture, nullptr);
  bool joined = true;
  for (auto& [member, follows] : capture_order) {
    joined &= capture_order[&stream][member] == follows[member];
    member->capture = nullptr;
  }
  capture_order.clear();
  if (capture->invalidated) fail(kCaptureInvalidated, "the capture failed at an earlier error");
  if (!joined) fail(kCaptureUnjoined, "the capture has work on a stream that was not joined");
  return capture->graph;
}

}  // namespace

Stream& stream_of(Stream* handle) {
  constexpr uintptr_t kLastDefaultHandle = 2;  // after null come the legacy and per-thread streams
  if (reinterpret_cast<uintptr_t>(handle) > kLastDefaultHandle) return *handle;
  const Context& context = bind_context();
  return context.green_stream ? *context.green_stream : default_streams[context.device];
}

uint64_t handle_of(const Stream& stream) {
  return stream.is_default ? 0 : reinterpret_cast<uint64_t>(&stream);
}

bool is_capturing(Stream& stream) {
  if (open_capture && !stream.capture) invalidate_capture("work on a stream outside the capture");
  return stream.capture != nullptr;
}

void enqueue(Stream& stream, Node node) {
  if (is_capturing(stream)) {
    stream.capture->graph->push_back(std::move(node));
    ++capture_order[&stream][&stream];
  } else if (node.calls_python) {
    big_lock.unlock();
    const std::unique_ptr<std::mutex, void (*)(std::mutex*)> relock(
        &big_lock, [](std::mutex* lock) { lock->lock(); });
    node.work(stream);
  } else {
    node.work(stream);
  }
}

void synchronise(Stream& stream) {
  if (stream.capture) invalidate_capture("synchronising");
  ++synchronisation_count;
}

void refuse_during_capture(const char* what) {
  if (!open_capture || capture_mode == kRelaxed || open_capture->mode == kRelaxed) return;
  if (open_capture->thread == std::this_thread::get_id() ||
      (open_capture->mode == kGlobal && capture_mode == kGlobal)) {
    invalidate_capture(what);
  }
}

// Streams.

EXPORT Status cudaStreamCreate(Stream** stream) {
  return guarded([&] {
    const Stream& default_stream = stream_of(nullptr);
    *stream = new Stream{default_stream.device, default_stream.green_sms};
  });
}
EXPORT Status cudaStreamCreateWithFlags(Stream** stream, unsigned) {
  return cudaStreamCreate(stream);
}
EXPORT Status cudaStreamCreateWithPriority(Stream** stream, unsigned, int) {
  return cudaStreamCreate(stream);
}
EXPORT Status cudaStreamDestroy(Stream*) { return kSuccess; }
EXPORT Status cudaStreamGetPriority(Stream*, int* priority) { return *priority = 0, kSuccess; }
EXPORT Status cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, kSuccess;
}
EXPORT Status cudaStreamQuery(Stream* stream) {
  return guarded([&] {
    if (stream_of(stream).capture) invalidate_capture("querying the stream");
  });
}
EXPORT Status cudaStreamSynchronize(Stream* stream) {
  return guarded([&] { synchronise(stream_of(stream)); });
}
EXPORT Status cuStreamSynchronize(Stream* stream) { return cudaStreamSynchronize(stream); }
EXPORT Status cudaDeviceSynchronize() {
  return guarded([&] { synchronise(open_capture ? *open_capture->origin : stream_of(nullptr)); });
}
EXPORT Status cuCtxSynchronize() { return cudaDeviceSynchronize(); }

// Events. Their times are the host's, and say nothing about a GPU.

EXPORT Status cudaEventCreate(Event** event) { return *event = new Event, kSuccess; }
EXPORT Status cudaEventCreateWithFlags(Event** event, unsigned) { return cudaEventCreate(event); }
EXPORT Status cudaEventDestroy(Event* event) { return delete event, kSuccess; }
EXPORT Status cudaEventRecord(Event* event, Stream* handle) {
  return guarded([&] {
    Stream& stream = stream_of(handle);
    *event = {std::chrono::steady_clock::now(), stream.capture};
    if (stream.capture) event->follows = capture_order[&stream];
  });
}
EXPORT Status cudaEventRecordWithFlags(Event* event, Stream* stream, unsigned) {
  return cudaEventRecord(event, stream);
}
EXPORT Status cudaEventQuery(Event* event) {
  return guarded([&] {
    if (event->capture.lock()) invalidate_capture("waiting for a captured event");
  });
}
EXPORT Status cudaEventSynchronize(Event* event) {
  if (const Status status = cudaEventQuery(event)) return status;
  return guarded([] { ++synchronisation_count; });
}
EXPORT Status cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return kSuccess;
}
EXPORT Status cudaStreamWaitEvent(Stream* handle, Event* event, unsigned) {
  return guarded([&] {
    const auto capture = event->capture.lock();
    if (!capture) return;
    Stream& stream = stream_of(handle);
    stream.capture = capture;  // which is how a stream joins a capture
    auto& follows = capture_order[&stream];
    for (const auto& [other, work] : event->follows)
      follows[other] = std::max(follows[other], work);
  });
}

// Graphs. A graph is a list, replayed in the order of its capture.

EXPORT Status cuThreadExchangeStreamCaptureMode(int* mode) {
  return std::swap(*mode, capture_mode), kSuccess;
}
EXPORT Status cudaThreadExchangeStreamCaptureMode(int* mode) {
  return cuThreadExchangeStreamCaptureMode(mode);
}
EXPORT Status cudaStreamBeginCapture(Stream* handle, int mode) {
  return guarded([&] {
    static uint64_t captures = 0;
    Stream& stream = stream_of(handle);
    if (handle_of(stream) == 0) fail(kCaptureUnsupported, "the default stream cannot capture");
    if (open_capture) fail(kIllegalState, "a capture is already under way");
    stream.capture = open_capture = std::make_shared<Capture>(Capture{++captures, &stream, mode});
    capture_order[&stream];
  });
}
EXPORT Status cudaStreamEndCapture(Stream* stream, Graph** graph) {
  *graph = nullptr;
  return guarded([&] { *graph = end_capture(stream_of(stream)); });
}
EXPORT Status cudaStreamGetCaptureInfo(Stream* stream, int* state, uint64_t* id, Graph** graph,
                                       void** dependencies, void** edges, size_t* count) {
  return guarded([&] {
    const auto& capture = stream_of(stream).capture;
    *state = capture ? 1 + capture->invalidated : 0;
    if (id) *id = capture ? capture->id : 0;
    if (graph) *graph = capture ? capture->graph : nullptr;
    if (dependencies) *dependencies = nullptr;
    if (edges) *edges = nullptr;
    if (count) *count = 0;
  });
}
EXPORT Status cudaStreamIsCapturing(Stream* stream, int* state) {
  return cudaStreamGetCaptureInfo(stream, state, nullptr, nullptr, nullptr, nullptr, nullptr);
}
EXPORT Status cuStreamIsCapturing(Stream* stream, int* state) {
  return cudaStreamIsCapturing(stream, state);
}
EXPORT Status cudaGraphGetNodes(Graph* graph, Node** nodes, size_t* count) {
  for (size_t i = 0; nodes && i < std::min(*count, graph->size()); ++i) nodes[i] = &(*graph)[i];
  return *count = graph->size(), kSuccess;
}
EXPORT Status cudaGraphInstantiateWithFlags(Graph** executable, Graph* graph, uint64_t) {
  return *executable = new Graph(*graph), kSuccess;
}
EXPORT Status cudaGraphDestroy(Graph* graph) {
  return guarded([&] { delete graph; });
}
EXPORT Status cudaGraphExecDestroy(Graph* executable) { return cudaGraphDestroy(executable); }
EXPORT Status cudaGraphLaunch(Graph* executable, Stream* stream) {
  return guarded([&] {
    for (const Node& node : *executable) enqueue(stream_of(stream), node);
  });
}

}  // namespace gpusim
