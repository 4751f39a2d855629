#include "launcher.h"

#include <numeric>

#include "scratch.h"

namespace pytriton_ops {
namespace {

// Loading a module is no stream work, so allow it while this thread captures a CUDA graph.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() { Driver::get().exchange_capture_mode(&mode_); }
  ~RelaxedCaptureScope() { Driver::get().exchange_capture_mode(&mode_); }

 private:
  int mode_ = kCaptureModeRelaxed;
};

}  // namespace

Kernel::Kernel(int device_index, const std::string& cubin, std::string name, unsigned threads,
               unsigned shared_bytes)
    : name(std::move(name)),
      threads(threads),
      shared_bytes(shared_bytes),
      device(device_handle(device_index)),
      context(primary_context(device_index)) {
  const Driver& driver = Driver::get();
  const ContextScope on_device(context);
  const RelaxedCaptureScope relaxed;
  Module module = nullptr;
  driver.check(driver.load_module(&module, cubin.data()), "loading a compiled kernel");
  driver.check(driver.get_function(&function, module, this->name.c_str()), "finding the kernel");
  if (shared_bytes > 0) {
    driver.check(
        driver.set_function_attribute(function, kFunctionMaxDynamicSharedBytes, shared_bytes),
        "reserving shared memory");
  }
}

Launcher::Launcher(std::shared_ptr<Kernel> kernel, std::array<unsigned, 3> grid,
                   std::vector<size_t> words_per_parameter, bool dependent)
    : kernel_(std::move(kernel)),
      grid_(grid),
      words_per_parameter_(std::move(words_per_parameter)),
      word_count_(std::accumulate(words_per_parameter_.begin(), words_per_parameter_.end(), 0)),
      dependent_(dependent) {}

void Launcher::run(Stream stream, uint64_t* words) const {
  Scratch<void*, kUsualWords> parameters(words_per_parameter_.size());
  for (size_t i = 0; i < words_per_parameter_.size(); ++i) {
    parameters[i] = words;
    words += words_per_parameter_[i];
  }

  const Driver& driver = Driver::get();
  const ContextScope on_device(kernel_->context, kernel_->device);
  LaunchAttribute overlap{kLaunchProgrammaticStreamSerialization, {1}};
  const LaunchConfig config{{grid_[0], grid_[1], grid_[2]},
                            {kernel_->threads, 1, 1},
                            kernel_->shared_bytes,
                            stream,
                            &overlap,
                            dependent_ ? 1u : 0u};
  if (const Status status = driver.launch(&config, kernel_->function, parameters.data(), nullptr)) {
    driver.fail(status, "launching " + kernel_->name);
  }
}

}  // namespace pytriton_ops
