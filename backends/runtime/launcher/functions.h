// Calls of cuSOLVER, cuBLAS and cuFFT. solvers.py says which function, and what each of its parameters is.
#pragma once

#include <array>
#include <tuple>

#include "vendor.h"

namespace hlo {

// The arena has room by an estimate, which needs no GPU. A call that asks for more gets memory of its own.
class Workspace {
 public:
  void reserve(const LibraryCall& call, int64_t needed) {
    place_ = call.places.back();
    if (needed > call.workspace_bytes) own_ = std::make_unique<DeviceMemory>(needed);
  }
  char* in(const Slots& slots) const { return own_ ? own_->data() : place_.in(slots); }

 private:
  Place place_;
  std::unique_ptr<DeviceMemory> own_;
};

struct FunctionCall : LibraryCall {
  struct Argument {
    enum Kind {
      kValue, kAddress, kScalar, kHandle, kObject, kWorkspace, kSize, kSizeOut, kHostWorkspace, kHostSize,
      kHostSizeOut, kIgnoredOut
    };

    Kind kind;
    // A scalar's second half is zero: it is the imaginary part of a complex one, which CUDA aligns as a whole.
    alignas(16) int64_t value[2];
    int64_t stride;

    explicit Argument(Reader& in) : kind(static_cast<Kind>(in.word())), value{in.word(), 0}, stride(in.word()) {}
  };

  struct Function {
    std::string name;
    std::vector<Argument> arguments;

    explicit Function(Reader& in) : name(in.bytes()), arguments(in.list<Argument>()) {}
  };

  Function function, query;  // the query, if it has a name, gives the size of the workspace
  std::string options;       // the kind of cuSOLVER's object that it takes, if any
  int64_t size_unit, repeats;

  explicit FunctionCall(Reader& in)
      : LibraryCall(in), function(in), query(in), options(in.bytes()), size_unit(in.word()), repeats(in.word()) {}

  std::unique_ptr<PlannedCall> plan(const Library& library) const override;
};

class PlannedFunction : public PlannedCall {
 public:
  PlannedFunction(const Library& library, const FunctionCall& call) : library_(library), call_(call) {
    if (!call.options.empty()) {
      void* object;
      library.call("cusolverDnCreate" + call.options, &object);
      options_ = Library::Object(object, library.function<void*>("cusolverDnDestroy" + call.options));
    }
    if (!call.query.name.empty()) invoke(call.query, nullptr, 0);
    workspace_.reserve(call, size_ * call.size_unit);
    host_workspace_.resize(host_size_);
  }

  void launch(const Slots& slots, CUstream stream) const override {
    if (library_.name == "cublas") {
      library_.call("cublasSetStream_v2", library_.handle(), stream);
      // Without one it would allocate, which the body of a loop in a graph may not.
      library_.call("cublasSetWorkspace_v2", library_.handle(), workspace_.in(slots), call_.workspace_bytes);
    } else {
      library_.call("cusolverDnSetStream", library_.handle(), stream);
    }
    for (int64_t item = 0; item < call_.repeats; ++item) invoke(call_.function, &slots, item);
  }

 private:
  // Every parameter is an integer or a pointer. On x86-64 and AArch64 Linux each then takes one 64-bit register or
  // stack slot, and a function ignores those past its last.
  void invoke(const FunctionCall::Function& function, const Slots* slots, int64_t item) const {
    std::array<int64_t, 20> words{};
    for (size_t i = 0; i < function.arguments.size(); ++i) words.at(i) = word(function.arguments[i], slots, item);
    std::apply([&](auto... all) { library_.call(function.name, all...); }, words);
  }

  int64_t word(const FunctionCall::Argument& argument, const Slots* slots, int64_t item) const {
    using Argument = FunctionCall::Argument;
    auto address = [](const void* pointer) { return reinterpret_cast<int64_t>(pointer); };
    switch (argument.kind) {
      case Argument::kValue: return argument.value[0];
      case Argument::kAddress:
        return slots ? address(call_.places[argument.value[0]].in(*slots) + item * argument.stride) : 0;
      case Argument::kScalar: return address(argument.value);
      case Argument::kHandle: return address(library_.handle());
      case Argument::kObject: return address(options_.get());
      case Argument::kWorkspace: return address(workspace_.in(*slots));
      case Argument::kSize: return size_;
      case Argument::kSizeOut: return address(&size_);
      case Argument::kHostWorkspace: return address(host_workspace_.data());
      case Argument::kHostSize: return host_size_;
      case Argument::kHostSizeOut: return address(&host_size_);
      case Argument::kIgnoredOut: return address(&ignored_);
    }
    return 0;
  }

  const Library& library_;
  const FunctionCall& call_;
  Library::Object options_{nullptr, nullptr};
  Workspace workspace_;
  mutable std::vector<char> host_workspace_;
  mutable int64_t size_ = 0, host_size_ = 0, ignored_ = 0;  // a query for an `int` fills in the low half
};

inline std::unique_ptr<PlannedCall> FunctionCall::plan(const Library& library) const {
  return std::make_unique<PlannedFunction>(library, *this);
}

struct Transform : LibraryCall {
  std::vector<long long> lengths;
  long long batch;
  int type, direction;
  std::string function;

  explicit Transform(Reader& in)
      : LibraryCall(in),
        lengths(in.words<long long>()),
        batch(in.word()),
        type(in.word()),
        direction(in.word()),
        function(in.bytes()) {}

  std::unique_ptr<PlannedCall> plan(const Library& cufft) const override;
};

class PlannedTransform : public PlannedCall {
 public:
  PlannedTransform(const Library& cufft, const Transform& transform) : cufft_(cufft), transform_(transform) {
    cufft.call("cufftCreate", &plan_);
    try {
      cufft.call("cufftSetAutoAllocation", plan_, 0);
      long long *dense = nullptr, one = 1;
      size_t needed = 0;
      cufft.call("cufftMakePlanMany64", plan_, static_cast<int>(transform.lengths.size()), transform.lengths.data(),
                 dense, one, one, dense, one, one, transform.type, transform.batch, &needed);
      workspace_.reserve(transform, needed);
    } catch (...) {
      cufft.function<int>("cufftDestroy")(plan_);
      throw;
    }
  }
  ~PlannedTransform() override { cufft_.function<int>("cufftDestroy")(plan_); }

  void launch(const Slots& slots, CUstream stream) const override {
    cufft_.call("cufftSetStream", plan_, stream);
    cufft_.call("cufftSetWorkArea", plan_, workspace_.in(slots));
    // A real transform has no parameter for the direction, and ignores it.
    cufft_.call(transform_.function, plan_, transform_.places[0].in(slots), transform_.places[1].in(slots),
                transform_.direction);
  }

 private:
  const Library& cufft_;
  const Transform& transform_;
  int plan_;
  Workspace workspace_;
};

inline std::unique_ptr<PlannedCall> Transform::plan(const Library& cufft) const {
  return std::make_unique<PlannedTransform>(cufft, *this);
}

}  // namespace hlo
