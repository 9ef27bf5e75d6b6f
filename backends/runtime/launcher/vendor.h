// NVIDIA's libraries. They are found at run time, so the little that we use of each is declared in our own headers.
#pragma once

#include "driver.h"

namespace hlo {

// An open library, and a handle of it for the current device.
class Library {
 public:
  using Object = std::unique_ptr<void, int (*)(void*)>;

  Library(const std::string& name, const std::string& path)
      : name(name),
        no_memory_(name == "cudnn" ? 4004 : name == "cusolver" || name == "cufft" ? 2 : 3),
        library_(open(path)),
        handle_(create_handle()) {}

  const std::string name;

  // Arguments must have exactly the types that the library declares.
  template <typename... Arguments>
  auto function(const std::string& name) const -> int (*)(Arguments...) {
    void* symbol = dlsym(library_, name.c_str());
    if (!symbol) throw std::runtime_error("the library lacks " + name);
    return reinterpret_cast<int (*)(Arguments...)>(symbol);
  }

  template <typename... Arguments>
  void call(const std::string& name, Arguments... arguments) const {
    int status = function<Arguments...>(name)(arguments...);
    if (status == no_memory_) throw OutOfMemory(name + " ran out of memory");
    if (status) throw std::runtime_error(name + " failed with status " + std::to_string(status));
  }

  template <typename... Arguments>
  Object create(const std::string& kind, Arguments... arguments) const {
    void* object;
    call(kind + "Create", &object, arguments...);
    return Object(object, function<void*>(kind + "Destroy"));
  }

  void* handle() const { return handle_.get(); }

 private:
  static void* open(const std::string& path) {
    void* library = dlopen(path.c_str(), RTLD_NOW);
    if (!library) throw std::runtime_error(dlerror());
    return library;
  }

  Object create_handle() const {
    if (name == "cufft") return Object(nullptr, nullptr);
    if (name != "cublas") return create(name == "cusolver" ? "cusolverDn" : name);
    void* handle;
    call("cublasCreate_v2", &handle);
    return Object(handle, function<void*>("cublasDestroy_v2"));
  }

  int no_memory_;  // the status that says so
  void* library_;
  Object handle_;
};

// A call with its algorithm chosen, on one device.
struct PlannedCall {
  virtual ~PlannedCall() = default;
  virtual void launch(const Slots& slots, CUstream stream) const = 0;
};

// vendor.py describes it.
struct LibraryCall {
  std::string path;
  int64_t choice;  // which of the library's suggestions, or else its last
  int64_t workspace_bytes;
  std::vector<Place> places;

  explicit LibraryCall(Reader& in)
      : path(in.bytes()), choice(in.word()), workspace_bytes(in.word()), places(in.list<Place>()) {}
  virtual ~LibraryCall() = default;
  virtual std::unique_ptr<PlannedCall> plan(const Library& library) const = 0;

  bool moved(const Slots& before, const Slots& after) const {
    for (const Place& place : places) {
      if (before[place.slot] != after[place.slot]) return true;
    }
    return false;
  }
};

std::unique_ptr<LibraryCall> read_library_call(const std::string& library, Reader& in);

}  // namespace hlo
