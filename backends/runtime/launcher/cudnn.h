// Convolutions by cuDNN, through its back-end interface. The numbers are those of cudnn_graph.h.
#pragma once

#include <algorithm>
#include <optional>

#include "vendor.h"

namespace hlo {

// One of a layer's three arrays, from the other two. Each has its channels minor.
struct Convolution : LibraryCall {
  enum { kImage, kFilters, kOutput, kWorkspace };  // its places

  int32_t type;
  int64_t computed;
  std::vector<int64_t> dims[3], strides, dilations, padding;

  explicit Convolution(Reader& in)
      : LibraryCall(in),
        type(in.word()),
        computed(in.word()),
        dims{in.words<int64_t>(), in.words<int64_t>(), in.words<int64_t>()},
        strides(in.words<int64_t>()),
        dilations(in.words<int64_t>()),
        padding(in.words<int64_t>()) {}

  std::unique_ptr<PlannedCall> plan(const Library& cudnn) const override;
};

namespace cudnn {

enum Kind { kWindow = 1, kEngine, kConfiguration, kHeuristics, kPlan, kGraph = 15, kAddresses, kTensor };
enum Type { kHandle, kDataType, kInt64 = 3, kFloat, kPointer = 6, kWindowMode, kHeuristicsMode };
enum { kNumericalNote = 11, kDescriptor = 15, kBehaviorNote = 19 };

// Every object of the interface is a bag of numbered attributes.
class Descriptor {
 public:
  Descriptor(const Library& library, int kind)
      : library_(&library), object_(nullptr, library.function<void*>("cudnnBackendDestroyDescriptor")) {
    void* object;
    library.call("cudnnBackendCreateDescriptor", kind, &object);
    object_.reset(object);
  }

  template <typename Value>
  void set(int attribute, int type, const std::vector<Value>& values) {
    library_->call("cudnnBackendSetAttribute", get(), attribute, type, int64_t(values.size()), values.data());
  }
  template <typename Value>
  void set(int attribute, int type, Value value) {
    set(attribute, type, std::vector<Value>{value});
  }
  void set(int attribute, const Descriptor& other) { set(attribute, kDescriptor, other.get()); }

  // `values` gives the room, and for descriptors the objects to fill.
  template <typename Value>
  std::vector<Value> read(int attribute, int type, std::vector<Value> values) const {
    int64_t count = 0;
    library_->call("cudnnBackendGetAttribute", get(), attribute, type, int64_t(values.size()), &count, values.data());
    values.resize(std::min<size_t>(count, values.size()));
    return values;
  }

  void finish() { library_->call("cudnnBackendFinalize", get()); }
  bool try_finish() { return library_->function<void*>("cudnnBackendFinalize")(get()) == 0; }
  void* get() const { return object_.get(); }

 private:
  const Library* library_;
  Library::Object object_;
};

class PlannedConvolution : public PlannedCall {
 public:
  PlannedConvolution(const Library& cudnn, const Convolution& call) : cudnn_(cudnn), call_(call) {
    constexpr int kGraphHandle = 800, kGraphOperations = 801, kBestGuesses = 3, kFallbacks = 2;
    Descriptor operation = describe_operation(), graph(cudnn, kGraph);
    graph.set(kGraphHandle, kHandle, cudnn.handle());
    graph.set(kGraphOperations, operation);
    graph.finish();
    for (int mode : {kBestGuesses, kFallbacks}) {
      if (!plan_) choose_plan(graph, mode);
    }
    if (!plan_) throw std::runtime_error("cuDNN has no engine for this convolution");
    parts_.push_back(std::move(operation));
    parts_.push_back(std::move(graph));
  }

  void launch(const Slots& slots, CUstream stream) const override {
    constexpr int kIds = 1000, kPointers = 1001, kWorkspace = 1003;
    auto address = [&](int index) { return call_.places[index].in(slots); };
    Descriptor addresses(cudnn_, kAddresses);
    addresses.set(kIds, kInt64, std::vector<int64_t>{1, 2, 3});
    addresses.set(kPointers, kPointer, std::vector<char*>{address(0), address(1), address(2)});
    addresses.set(kWorkspace, kPointer, address(Convolution::kWorkspace));
    addresses.finish();
    cudnn_.call("cudnnSetStream", cudnn_.handle(), stream);
    cudnn_.call("cudnnBackendExecute", cudnn_.handle(), plan_->get(), addresses.get());
  }

 private:
  Descriptor describe_operation() {
    // By the array that it computes: its kind, its first attribute, and the attributes of the three arrays.
    struct Form {
      int kind, first, arrays[3];
    };
    constexpr Form kForms[] = {{12, 706, {710, 709, 711}}, {11, 712, {716, 715, 717}}, {10, 700, {704, 703, 705}}};
    const Form& form = kForms[call_.computed];
    Descriptor operation(cudnn_, form.kind);
    operation.set(form.first, kFloat, 1.0f);      // scales the result
    operation.set(form.first + 1, kFloat, 0.0f);  // scales what its memory held
    operation.set(form.first + 2, parts_.emplace_back(describe_window()));
    for (int array = 0; array < 3; ++array) operation.set(form.arrays[array], parts_.emplace_back(describe_array(array)));
    operation.finish();
    return operation;
  }

  Descriptor describe_window() const {
    enum { kSumType = 100, kMode, kDilations, kStrides, kPaddingAfter, kPaddingBefore, kRank };
    constexpr int32_t kF32 = 0, kCorrelation = 1;
    Descriptor window(cudnn_, kWindow);
    window.set(kSumType, kDataType, kF32);
    window.set(kMode, kWindowMode, kCorrelation);
    window.set(kRank, kInt64, int64_t(call_.strides.size()));
    window.set(kDilations, kInt64, call_.dilations);
    window.set(kStrides, kInt64, call_.strides);
    for (int end : {kPaddingBefore, kPaddingAfter}) window.set(end, kInt64, call_.padding);
    window.finish();
    return window;
  }

  Descriptor describe_array(int array) const {
    enum { kAlignment = 900, kElement, kDims, kStrides, kId = 906 };
    const std::vector<int64_t>& dims = call_.dims[array];
    std::vector<int64_t> strides(dims.size(), 1);
    strides[0] = dims[1];
    for (size_t dim = dims.size(); dim-- > 2; strides[0] *= dims[dim]) strides[dim] = strides[0];
    Descriptor tensor(cudnn_, kTensor);
    tensor.set(kAlignment, kInt64, int64_t{16});
    tensor.set(kElement, kDataType, call_.type);
    tensor.set(kDims, kInt64, dims);
    tensor.set(kStrides, kInt64, strides);
    tensor.set(kId, kInt64, int64_t{array + 1});
    tensor.finish();
    return tensor;
  }

  void choose_plan(const Descriptor& graph, int32_t mode) {
    enum { kMode = 200, kOfGraph, kSuggestions, kPlanHandle = 400, kPlanConfiguration, kPlanWorkspace };
    constexpr size_t kMostSuggestions = 64;
    Descriptor heuristics(cudnn_, kHeuristics);
    heuristics.set(kOfGraph, graph);
    heuristics.set(kMode, kHeuristicsMode, mode);
    if (!heuristics.try_finish()) return;
    std::vector<Descriptor> configurations;
    std::vector<void*> objects;
    while (objects.size() < kMostSuggestions) objects.push_back(configurations.emplace_back(cudnn_, kConfiguration).get());
    size_t count = heuristics.read(kSuggestions, kDescriptor, objects).size();
    for (size_t next = 0, left = call_.choice + 1; next < count && left; ++next) {
      if (!is_plain(configurations[next])) continue;
      Descriptor plan(cudnn_, kPlan);
      plan.set(kPlanHandle, kHandle, cudnn_.handle());
      plan.set(kPlanConfiguration, configurations[next]);
      if (!plan.try_finish() || plan.read<int64_t>(kPlanWorkspace, kInt64, {0}).at(0) > call_.workspace_bytes) continue;
      plan_ = std::move(plan);
      parts_.push_back(std::move(configurations[next]));
      --left;
    }
  }

  // Whether the engine only sums products, in f32 and in a fixed order, and needs no compiler.
  bool is_plain(const Descriptor& configuration) const {
    enum { kItsEngine = 300, kNumerics = 1303, kBehavior = 1305 };
    constexpr int32_t kNarrowsInputs = 1, kLastWinograd = 8, kCompiles = 0;
    Descriptor engine(cudnn_, kEngine);
    configuration.read<void*>(kItsEngine, kDescriptor, {engine.get()});
    for (int32_t note : engine.read(kNumerics, kNumericalNote, std::vector<int32_t>(16))) {
      if (note >= kNarrowsInputs && note <= kLastWinograd) return false;
    }
    std::vector<int32_t> behavior = engine.read(kBehavior, kBehaviorNote, std::vector<int32_t>(16));
    return std::find(behavior.begin(), behavior.end(), kCompiles) == behavior.end();
  }

  const Library& cudnn_;
  const Convolution& call_;
  std::vector<Descriptor> parts_;  // what the plan was made from, which may have to outlive it
  std::optional<Descriptor> plan_;
};

}  // namespace cudnn

inline std::unique_ptr<PlannedCall> Convolution::plan(const Library& cudnn) const {
  return std::make_unique<cudnn::PlannedConvolution>(cudnn, *this);
}

}  // namespace hlo
