// The CUDA driver, found at run time so that the launcher builds with no toolkit and on a machine with no GPU.
#pragma once

#include <dlfcn.h>

#include "cuda.h"
#include "program.h"

namespace hlo {

inline void* driver_symbol(const char* name) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = library ? dlsym(library, name) : nullptr;
  if (!symbol) throw std::runtime_error(std::string("the NVIDIA driver is missing or too old: it lacks ") + name);
  return symbol;
}

// cuda.h renames functions to their versioned symbols with macros, which the second level expands.
#define SYMBOL_NAME(function) #function
#define DRIVER(function)                                                                                \
  ([] {                                                                                                 \
    static auto* found = reinterpret_cast<decltype(&function)>(driver_symbol(SYMBOL_NAME(function)));   \
    return found;                                                                                       \
  }())
#define CUDA(function, ...) check(DRIVER(function)(__VA_ARGS__), #function)

inline void check(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = "unknown error";
  DRIVER(cuGetErrorString)(result, &reason);
  std::string message = std::string(function) + " failed: " + (reason ? reason : "unknown error");
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(message);
  throw std::runtime_error(message);
}

#if CUDA_VERSION < 13000
#define cuGraphAddNode cuGraphAddNode_v2  // the form with edge data, which later headers give this name
#endif

class CurrentContext {
 public:
  explicit CurrentContext(CUcontext context) : pushed_(DRIVER(cuCtxPushCurrent)(context) == CUDA_SUCCESS) {}
  ~CurrentContext() {
    CUcontext popped;
    if (pushed_) DRIVER(cuCtxPopCurrent)(&popped);
  }

 private:
  bool pushed_;
};

class DeviceMemory {
 public:
  explicit DeviceMemory(size_t bytes) {
    if (bytes) CUDA(cuMemAlloc, &address, bytes);
  }
  DeviceMemory(const DeviceMemory&) = delete;
  ~DeviceMemory() {
    if (address) DRIVER(cuMemFree)(address);
  }
  char* data() const { return reinterpret_cast<char*>(address); }

  CUdeviceptr address = 0;
};

// A driver object that is destroyed with its owner.
template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, CUresult (*)(Handle)>;

}  // namespace hlo
