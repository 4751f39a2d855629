// The driver's calls for loading and launching kernels.
#include <cstring>
#include <fstream>
#include <map>

#include "api/entry.h"
#include "api/kernels.h"

namespace gpusim {
namespace {

struct LoadedModule {
  Module module;
  std::map<std::string, Kernel> kernels;
};

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  Dim3 grid, block;
  unsigned shared_bytes;
  Stream* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

enum LaunchAttributeId { kCooperative = 2, kClusterSize = 4, kProgrammaticSerialization = 6 };
enum FunctionAttribute {
  kMaxThreads = 0,
  kStaticSharedBytes = 1,
  kLocalBytes = 3,
  kRegisters = 4,
  kMaxDynamicSharedBytes = 8,
};

Launch describe_launch(const Kernel& kernel, const LaunchConfig& config, void** arguments) {
  Launch launch{config.grid, config.block, config.shared_bytes};
  for (unsigned i = 0; i < config.attribute_count; ++i) {
    const auto& [id, value] = config.attributes[i];
    if (id == kCooperative) launch.cooperative = value[0];
    if (id == kProgrammaticSerialization) launch.dependent = value[0];
    if (id == kClusterSize && value[0] * value[1] * value[2] > 1) {
      fail(kNotSupported, "cannot launch ", kernel.name, ": clusters are not simulated");
    }
  }
  launch.parameters.resize(kernel.program.parameter_bytes);
  for (const Parameter& parameter : kernel.program.parameters) {
    if (arguments == nullptr) fail(kInvalidValue, "cannot launch ", kernel.name, ": no arguments");
    std::memcpy(&launch.parameters[parameter.offset], *arguments++, parameter.bytes);
  }
  return launch;
}

}  // namespace

EXPORT Status cuModuleLoadData(LoadedModule** loaded, const void* image) {
  return guarded([&] {
    std::unique_ptr<LoadedModule> made(new LoadedModule{{image, current_context().device}});
    const int built_for = made->module.architecture, device = settings.profile.architecture;
    const bool is_cubin = !made->module.cubin.resources.empty();
    const bool is_specific = made->module.is_architecture_specific;
    if (built_for > device || (is_specific && built_for != device) ||
        (is_cubin && built_for && built_for / 10 != device / 10)) {
      fail(kNoBinaryForGpu, "a module for sm_", built_for, is_specific ? "a" : "",
           " cannot run on sm_", device);
    }
    *loaded = made.release();
  });
}
EXPORT Status cuModuleLoadDataEx(LoadedModule** loaded, const void* image, unsigned, int*, void**) {
  return cuModuleLoadData(loaded, image);
}
EXPORT Status cuModuleLoad(LoadedModule** loaded, const char* path) {
  std::ostringstream image;
  image << std::ifstream(path, std::ios::binary).rdbuf();
  return cuModuleLoadData(loaded, image.str().c_str());
}
// A module stays loaded, since a graph may still hold its kernels.
EXPORT Status cuModuleUnload(LoadedModule*) { return kSuccess; }

EXPORT Status cuModuleGetFunction(Kernel** kernel, LoadedModule* loaded, const char* name) {
  return guarded([&] {
    if (!loaded->kernels.contains(name)) {
      Program program = translate(loaded->module, name);
      const int room = kDefaultSharedBytes - program.static_shared_bytes;
      loaded->kernels.emplace(name, Kernel{name, loaded->module, std::move(program),
                                           loaded->module.cubin.resources[name], room});
    }
    *kernel = &loaded->kernels.at(name);
  });
}

EXPORT Status cuFuncGetAttribute(int* value, int attribute, const Kernel* kernel) {
  *value = attribute == kMaxThreads              ? kernel->max_threads()
           : attribute == kStaticSharedBytes     ? kernel->program.static_shared_bytes
           : attribute == kLocalBytes            ? kernel->resources.stack_bytes
           : attribute == kRegisters             ? kernel->resources.registers
           : attribute == kMaxDynamicSharedBytes ? kernel->max_dynamic_shared_bytes
                                                 : 0;
  return kSuccess;
}
EXPORT Status cuFuncSetAttribute(Kernel* kernel, int attribute, int value) {
  return guarded([&] {
    if (attribute != kMaxDynamicSharedBytes) return;  // the others are hints
    const int room = settings.profile.shared_bytes_per_block - kernel->program.static_shared_bytes;
    if (value < 0 || value > room) {
      fail(kInvalidValue, kernel->name, " asks for ", value,
           " bytes of dynamic shared memory, and the device has ", room);
    }
    kernel->max_dynamic_shared_bytes = value;
  });
}
EXPORT Status cuFuncSetCacheConfig(Kernel*, int) { return kSuccess; }
EXPORT Status cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const Kernel* kernel,
                                                          int threads, size_t shared_bytes) {
  return *blocks = kernel->resident_blocks_per_sm(threads, shared_bytes), kSuccess;
}

EXPORT Status cuLaunchKernelEx(const LaunchConfig* config, const Kernel* kernel, void** arguments,
                               void**) {
  return guarded([&] {
    launch_kernel(*kernel, describe_launch(*kernel, *config, arguments), config->stream);
  });
}
EXPORT Status cuLaunchKernel(const Kernel* kernel, unsigned grid_x, unsigned grid_y,
                             unsigned grid_z, unsigned x, unsigned y, unsigned z,
                             unsigned shared_bytes, Stream* stream, void** arguments, void**) {
  const LaunchConfig config{{grid_x, grid_y, grid_z}, {x, y, z}, shared_bytes, stream};
  return cuLaunchKernelEx(&config, kernel, arguments, nullptr);
}
EXPORT Status cuLaunchCooperativeKernel(const Kernel* kernel, unsigned grid_x, unsigned grid_y,
                                        unsigned grid_z, unsigned x, unsigned y, unsigned z,
                                        unsigned shared_bytes, Stream* stream, void** arguments) {
  const LaunchAttribute together{kCooperative, {1}};
  const LaunchConfig config{
      {grid_x, grid_y, grid_z}, {x, y, z}, shared_bytes, stream, &together, 1};
  return cuLaunchKernelEx(&config, kernel, arguments, nullptr);
}

}  // namespace gpusim
