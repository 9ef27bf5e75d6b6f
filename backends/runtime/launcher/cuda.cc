// Runs a program of GPU kernels, as CUDA graphs or by direct launches. stages.py plans it and cuda.py describes it.
#include <list>
#include <map>
#include <mutex>

#include "call.h"
#include "vendor.h"

namespace hlo {
namespace {

// A steady loop shows 2 or 3 sets of addresses, as JAX's allocator hands the same blocks back in turn.
constexpr size_t kMostGraphs = 4;
constexpr unsigned kDefaultSharedBytes = 48 * 1024;

struct Node {
  enum Kind { kCall, kWhile, kSwitch, kLibraryCall };

  struct Graph {
    std::vector<Node> nodes;

    explicit Graph(Reader& in) : nodes(in.list<Node>()) {}
  };

  Kind kind;
  int64_t index;  // which call, condition or library call
  bool early;     // it may start before what it follows has ended
  std::vector<int64_t> follows;
  std::vector<Graph> bodies;

  explicit Node(Reader& in)
      : kind(static_cast<Kind>(in.word())),
        index(in.word()),
        early(in.word()),
        follows(in.words<int64_t>()),
        bodies(in.list<Graph>()) {}
};

struct AnyLibraryCall {
  std::string library;
  std::unique_ptr<LibraryCall> call;

  explicit AnyLibraryCall(Reader& in) : library(in.bytes()), call(read_library_call(library, in)) {}
};

// What the host does. Most programs are one graph, but a graph cannot hold some library calls, nor a loop around one.
struct Stage {
  enum Kind { kGraph, kDirect, kRepeat, kWhile, kIf, kSwitch };

  struct Sequence {
    std::vector<Stage> stages;

    explicit Sequence(Reader& in) : stages(in.list<Stage>()) {}
  };

  Kind kind;
  int64_t number;  // which graph, or how many trips
  Place tested;
  std::vector<Sequence> sequences;

  explicit Stage(Reader& in)
      : kind(static_cast<Kind>(in.word())), number(in.word()), tested(in), sequences(in.list<Sequence>()) {}
};

struct Description {
  std::string constants;
  size_t conditions;
  std::vector<Kernel> kernels;
  std::vector<Call> calls;
  std::vector<AnyLibraryCall> library_calls;
  std::vector<Node::Graph> graphs;
  Stage::Sequence main;

  explicit Description(Reader& in)
      : constants(in.bytes()),
        conditions(in.word()),
        kernels(in.list<Kernel>()),
        calls(in.list<Call>()),
        library_calls(in.list<AnyLibraryCall>()),
        graphs(in.list<Node::Graph>()),
        main(in) {}
};

// A program's kernels and constants on one device.
class Loaded {
 public:
  Loaded(const Description& description, CUcontext context, CUstream stream)
      : description(description), context(context), constants(description.constants.size()) {
    for (const Kernel& kernel : description.kernels) load(kernel);
    for (const auto& [library, call] : description.library_calls) {
      planned_.push_back(call->plan(libraries_.try_emplace(library, library, call->path).first->second));
    }
    if (constants.address) {
      CUDA(cuMemcpyHtoDAsync, constants.address, description.constants.data(), description.constants.size(), stream);
      CUDA(cuStreamSynchronize, stream);  // later calls may be on other streams
    }
  }

  // Both of the driver's structures for a kernel node have these fields.
  template <typename NodeParameters>
  void describe(NodeParameters& node, const Call& call, const Slots& slots,
                const std::vector<CUgraphConditionalHandle>& conditions) {
    const Kernel& kernel = description.kernels[call.kernel];
    node.func = functions_[call.kernel];
    node.gridDimX = call.programs;
    node.blockDimX = kernel.threads;
    node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1;
    node.sharedMemBytes = kernel.shared_bytes;
    node.kernelParams = values_.fill(call, slots, conditions);
  }

  void launch(const Node& node, const Slots& slots, CUstream stream) {
    if (node.kind == Node::kLibraryCall) return planned_[node.index]->launch(slots, stream);
    CUDA_KERNEL_NODE_PARAMS kernel{};
    describe(kernel, description.calls[node.index], slots, {});
    CUlaunchAttribute early{};
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
    unsigned grid = kernel.gridDimX, block = kernel.blockDimX;
    CUlaunchConfig config{grid, 1, 1, block, 1, 1, kernel.sharedMemBytes, stream, &early, node.early};
    CUDA(cuLaunchKernelEx, &config, kernel.func, kernel.kernelParams, nullptr);
  }

  // The kernels that a library launches for one call.
  Owned<CUgraph> capture(int64_t index, const Slots& slots) {
    CUstream stream;
    CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    Owned<CUstream> owned(stream, DRIVER(cuStreamDestroy));
    CUDA(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
    std::exception_ptr failure;
    try {
      planned_[index]->launch(slots, stream);
    } catch (...) {
      failure = std::current_exception();
    }
    CUgraph graph = nullptr;
    CUresult ended = DRIVER(cuStreamEndCapture)(stream, &graph);
    Owned<CUgraph> captured(graph, DRIVER(cuGraphDestroy));
    if (failure) std::rethrow_exception(failure);
    check(ended, "cuStreamEndCapture");
    return captured;
  }

  // These libraries keep device memory of their own, so two runs may not overlap.
  bool has_shared_state() const {
    return libraries_.count("cusolver") || libraries_.count("cublas") || libraries_.count("cufft");
  }

  const Description& description;
  const CUcontext context;
  const DeviceMemory constants;

 private:
  void load(const Kernel& kernel) {
    CUmodule module;
    CUDA(cuModuleLoadData, &module, kernel.image.c_str());
    modules_.emplace_back(module, DRIVER(cuModuleUnload));
    CUfunction function;
    CUDA(cuModuleGetFunction, &function, module, kernel.name.c_str());
    if (kernel.shared_bytes > kDefaultSharedBytes) {
      CUDA(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes);
    }
    functions_.push_back(function);
  }

  std::vector<Owned<CUmodule>> modules_;
  std::vector<CUfunction> functions_;
  std::map<std::string, Library> libraries_;
  std::vector<std::unique_ptr<PlannedCall>> planned_;
  ParameterValues values_;
};

// An executable graph for one set of addresses. Its launches never overlap, so it can own its loops' counters.
class Instance {
 public:
  Instance(Loaded& loaded, const Node::Graph& plan, const Slots& slots)
      : loaded_(loaded),
        counters_(loaded.description.conditions * sizeof(uint64_t)),
        conditions_(loaded.description.conditions),
        slots_(with_counters(slots)) {
    CUgraph graph;
    CUDA(cuGraphCreate, &graph, 0);
    graph_.reset(graph);
    add_nodes(graph, plan);
    CUgraphExec executable;
    CUDA(cuGraphInstantiateWithFlags, &executable, graph, 0);
    executable_.reset(executable);
  }

  bool is_for(const Slots& slots) const { return std::equal(slots.begin(), slots.end(), slots_.begin()); }

  // Touches only the kernels that use a buffer which moved. Launches already queued keep their addresses.
  void move_to(const Slots& slots) {
    Slots after = with_counters(slots);
    for (auto [node, call] : kernel_nodes_) {
      if (!call->moved(slots_, after)) continue;
      CUDA_KERNEL_NODE_PARAMS parameters{};
      loaded_.describe(parameters, *call, after, conditions_);
      CUDA(cuGraphExecKernelNodeSetParams, executable_.get(), node, &parameters);
    }
    for (auto [node, index] : library_nodes_) {
      if (!loaded_.description.library_calls[index].call->moved(slots_, after)) continue;
      CUDA(cuGraphExecChildGraphNodeSetParams, executable_.get(), node, loaded_.capture(index, after).get());
    }
    slots_ = std::move(after);
  }

  void launch(CUstream stream) { CUDA(cuGraphLaunch, executable_.get(), stream); }

 private:
  Slots with_counters(Slots slots) const {
    slots.push_back(counters_.data());
    return slots;
  }

  void add_nodes(CUgraph graph, const Node::Graph& plan) {
    for (const Node& node : plan.nodes) {
      if (node.bodies.empty()) continue;
      CUDA(cuGraphConditionalHandleCreate, &conditions_[node.index], graph, loaded_.context, 0, 0);
    }
    std::vector<CUgraphNode> added;
    for (const Node& node : plan.nodes) {
      std::vector<CUgraphNode> follows;
      for (int64_t index : node.follows) follows.push_back(added[index]);
      added.push_back(node.kind == Node::kCall          ? add_call(graph, node, follows)
                      : node.kind == Node::kLibraryCall ? add_library_call(graph, node, follows)
                                                        : add_control(graph, node, follows));
    }
  }

  CUgraphNode add_call(CUgraph graph, const Node& node, const std::vector<CUgraphNode>& follows) {
    const Call& call = loaded_.description.calls[node.index];
    CUgraphNodeParams parameters{};
    parameters.type = CU_GRAPH_NODE_TYPE_KERNEL;
    loaded_.describe(parameters.kernel, call, slots_, conditions_);
    CUgraphEdgeData early{};
    early.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    early.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    std::vector<CUgraphEdgeData> edges(follows.size(), node.early ? early : CUgraphEdgeData{});
    CUgraphNode added;
    CUDA(cuGraphAddNode, &added, graph, follows.data(), edges.data(), follows.size(), &parameters);
    kernel_nodes_.emplace_back(added, &call);
    return added;
  }

  CUgraphNode add_library_call(CUgraph graph, const Node& node, const std::vector<CUgraphNode>& follows) {
    CUgraphNode added;
    Owned<CUgraph> child = loaded_.capture(node.index, slots_);
    CUDA(cuGraphAddChildGraphNode, &added, graph, follows.data(), follows.size(), child.get());
    library_nodes_.emplace_back(added, node.index);
    return added;
  }

  CUgraphNode add_control(CUgraph graph, const Node& node, const std::vector<CUgraphNode>& follows) {
    CUgraphNodeParams parameters{};
    parameters.type = CU_GRAPH_NODE_TYPE_CONDITIONAL;
    parameters.conditional.handle = conditions_[node.index];
    parameters.conditional.type = node.kind == Node::kWhile ? CU_GRAPH_COND_TYPE_WHILE : CU_GRAPH_COND_TYPE_SWITCH;
    parameters.conditional.size = node.bodies.size();
    parameters.conditional.ctx = loaded_.context;
    CUgraphNode added;
    CUDA(cuGraphAddNode, &added, graph, follows.data(), nullptr, follows.size(), &parameters);
    for (size_t i = 0; i < node.bodies.size(); ++i) add_nodes(parameters.conditional.phGraph_out[i], node.bodies[i]);
    return added;
  }

  Loaded& loaded_;
  DeviceMemory counters_;
  std::vector<CUgraphConditionalHandle> conditions_;
  Slots slots_;
  std::vector<std::pair<CUgraphNode, const Call*>> kernel_nodes_;
  std::vector<std::pair<CUgraphNode, int64_t>> library_nodes_;
  Owned<CUgraph> graph_{nullptr, DRIVER(cuGraphDestroy)};
  Owned<CUgraphExec> executable_{nullptr, DRIVER(cuGraphExecDestroy)};
};

// The instances of one graph, most recently used first.
class Instances {
 public:
  Instance& find(Loaded& loaded, const Node::Graph& plan, const Slots& slots) {
    auto found = instances_.begin();
    while (found != instances_.end() && !found->is_for(slots)) ++found;
    if (found != instances_.end()) {
      instances_.splice(instances_.begin(), instances_, found);
    } else if (instances_.size() == kMostGraphs || !add(loaded, plan, slots)) {
      std::list<Instance> oldest;  // dropped if the update fails half way
      oldest.splice(oldest.begin(), instances_, std::prev(instances_.end()));
      oldest.front().move_to(slots);
      instances_.splice(instances_.begin(), oldest);
    }
    return instances_.front();
  }

 private:
  bool add(Loaded& loaded, const Node::Graph& plan, const Slots& slots) try {
    instances_.emplace_front(loaded, plan, slots);
    return true;
  } catch (const OutOfMemory&) {
    if (instances_.empty()) throw;
    return false;
  }

  std::list<Instance> instances_;
};

// Everything that a program keeps for one device. A failure leaves it fit for the next call.
class DeviceState {
 public:
  ~DeviceState() {
    if (!loaded_) return;
    CurrentContext current(loaded_->context);
    instances_.clear();
    finished_.reset();
    loaded_.reset();  // unloading a module waits for the kernels that are still queued
  }

  void initialize(const Description& description, CUcontext context, Slots& slots, CUstream stream) {
    std::lock_guard<std::mutex> lock(mutex_);
    CurrentContext current(context);
    load(description, context, slots, stream);
    instantiate(description.main, slots);
  }

  void run(const Description& description, CUcontext context, Slots& slots, CUstream stream) {
    std::lock_guard<std::mutex> lock(mutex_);
    CurrentContext current(context);
    load(description, context, slots, stream);
    if (finished_ && stream != last_stream_) CUDA(cuStreamWaitEvent, stream, finished_.get(), 0);
    run(description.main, slots, stream);
    if (finished_) CUDA(cuEventRecord, finished_.get(), stream);
    last_stream_ = stream;
  }

 private:
  void load(const Description& description, CUcontext context, Slots& slots, CUstream stream) {
    if (!loaded_) loaded_ = std::make_unique<Loaded>(description, context, stream);
    if (!finished_ && loaded_->has_shared_state()) {
      CUevent event;
      CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
      finished_ = Owned<CUevent>(event, DRIVER(cuEventDestroy));
    }
    slots.push_back(loaded_->constants.data());
  }

  Instance& instance(int64_t graph, const Slots& slots) {
    return instances_[graph].find(*loaded_, loaded_->description.graphs[graph], slots);
  }

  void instantiate(const Stage::Sequence& sequence, const Slots& slots) {
    for (const Stage& stage : sequence.stages) {
      if (stage.kind == Stage::kGraph) instance(stage.number, slots);
      for (const Stage::Sequence& inner : stage.sequences) instantiate(inner, slots);
    }
  }

  void run(const Stage::Sequence& sequence, const Slots& slots, CUstream stream) {
    for (const Stage& stage : sequence.stages) {
      auto inner = [&](size_t number) { run(stage.sequences[number], slots, stream); };
      auto read = [&](size_t bytes) {
        uint32_t value = 0;  // unsigned, so that a negative index is past the end too
        CUDA(cuMemcpyDtoHAsync, &value, reinterpret_cast<CUdeviceptr>(stage.tested.in(slots)), bytes, stream);
        CUDA(cuStreamSynchronize, stream);
        return value;
      };
      switch (stage.kind) {
        case Stage::kGraph:
          instance(stage.number, slots).launch(stream);
          break;
        case Stage::kDirect:
          for (const Node& node : loaded_->description.graphs[stage.number].nodes) loaded_->launch(node, slots, stream);
          break;
        case Stage::kRepeat:
          for (int64_t trip = 0; trip < stage.number; ++trip) inner(0);
          break;
        case Stage::kWhile:
          while (inner(0), read(1)) inner(1);
          break;
        case Stage::kIf:
          inner(read(1) ? 0 : 1);
          break;
        case Stage::kSwitch:
          inner(std::min<size_t>(read(4), stage.sequences.size() - 1));
      }
    }
  }

  std::mutex mutex_;
  std::unique_ptr<Loaded> loaded_;
  std::map<int64_t, Instances> instances_;
  Owned<CUevent> finished_{nullptr, nullptr};  // of the last run, which one on another stream has to wait for
  CUstream last_stream_ = nullptr;
};

class CudaProgram : public Program {
 public:
  explicit CudaProgram(Reader& in) : Program(in), description_(in) {}

  void initialize(Slots& slots, void* stream) override {
    CUcontext context = context_of(stream);
    state_for(context).initialize(description_, context, slots, static_cast<CUstream>(stream));
  }

  void run(Slots& slots, void* stream) override {
    CUcontext context = context_of(stream);
    state_for(context).run(description_, context, slots, static_cast<CUstream>(stream));
  }

 private:
  static CUcontext context_of(void* stream) {
    CUcontext context;
    CUDA(cuStreamGetCtx, static_cast<CUstream>(stream), &context);
    return context;
  }

  DeviceState& state_for(CUcontext context) {
    std::lock_guard<std::mutex> lock(mutex_);
    return devices_[context];
  }

  const Description description_;
  std::mutex mutex_;
  std::map<CUcontext, DeviceState> devices_;
};

}  // namespace

const bool kRunsOnStream = true;

std::shared_ptr<Program> read_program(Reader& in) { return std::make_shared<CudaProgram>(in); }

}  // namespace hlo
