// The two ways into either launcher: XLA's FFI and plain C. The launcher defines `read_program` and `kRunsOnStream`.
#pragma once

#include <mutex>
#include <unordered_map>

#include "program.h"
#include "xla/ffi/api/c_api.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace hlo {

// Python and each XLA executable own a program together, so it outlives every call that is still queued.
using Owner = std::shared_ptr<Program>;

class Registry {
 public:
  static Registry& get() {
    static Registry* registry = new Registry;  // never destroyed: XLA's threads may outlive static destructors
    return *registry;
  }

  void add(int64_t id, const Owner& program) {
    std::lock_guard<std::mutex> lock(mutex_);
    if (programs_.size() >= sweep_at_) {
      for (auto it = programs_.begin(); it != programs_.end();) it = it->second.expired() ? programs_.erase(it) : ++it;
      sweep_at_ = 2 * programs_.size() + 1;
    }
    programs_[id] = program;
  }

  Owner find(int64_t id) {
    std::lock_guard<std::mutex> lock(mutex_);
    auto found = programs_.find(id);
    return found == programs_.end() ? nullptr : found->second.lock();
  }

 private:
  std::mutex mutex_;
  std::unordered_map<int64_t, std::weak_ptr<Program>> programs_;
  size_t sweep_at_ = 0;
};

inline Owner program_of(const XLA_FFI_CallFrame* frame) {
  auto* id = static_cast<XLA_FFI_Scalar*>(frame->attrs.attrs[0]);
  Owner program = Registry::get().find(*static_cast<int64_t*>(id->value));
  if (!program) throw std::runtime_error("this call is to a compiled program that this process does not hold");
  return program;
}

inline XLA_FFI_Error* hold_program(XLA_FFI_CallFrame* frame, XLA_FFI_TypeId* type) {
  XLA_FFI_State_Set_Args state{};
  state.struct_size = XLA_FFI_State_Set_Args_STRUCT_SIZE;
  state.ctx = frame->ctx;
  state.stage = XLA_FFI_ExecutionStage_INSTANTIATE;
  state.type_id = type;
  state.state = new Owner(program_of(frame));
  return frame->api->XLA_FFI_State_Set(&state);
}

// Loading a module or allocating waits for the whole device, which deadlocks while a peer waits for it inside NCCL.
// So that work is done in the initialize stage, which every device finishes before any of them executes.
inline XLA_FFI_Error* initialize_or_execute(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Stream_Get_Args stream{};
  stream.struct_size = XLA_FFI_Stream_Get_Args_STRUCT_SIZE;
  stream.ctx = frame->ctx;
  if (XLA_FFI_Error* error = kRunsOnStream ? frame->api->XLA_FFI_Stream_Get(&stream) : nullptr) return error;

  Owner program = program_of(frame);
  Slots slots;
  slots.reserve(program->caller_slots + 2);
  auto append = [&](void* buffer) { slots.push_back(static_cast<char*>(static_cast<XLA_FFI_Buffer*>(buffer)->data)); };
  for (int64_t i = 0; i < frame->args.size; ++i) append(frame->args.args[i]);
  for (int64_t i = 0; i < frame->rets.size; ++i) append(frame->rets.rets[i]);
  if (slots.size() + 1 == program->caller_slots) slots.push_back(nullptr);  // see `LoadedProgram.arena_bytes`
  if (slots.size() != program->caller_slots) throw std::runtime_error("the call has the wrong number of buffers");
  if (frame->stage == XLA_FFI_ExecutionStage_INITIALIZE) {
    program->initialize(slots, stream.stream);
  } else {
    program->run(slots, stream.stream);
  }
  return nullptr;
}

inline XLA_FFI_Error* ffi_error(XLA_FFI_CallFrame* frame, XLA_FFI_Error_Code code, const char* message) {
  std::string text = std::string("hlo-jit: ") + message;
  XLA_FFI_Error_Create_Args error{};
  error.struct_size = XLA_FFI_Error_Create_Args_STRUCT_SIZE;
  error.message = text.c_str();
  error.errc = code;
  return frame->api->XLA_FFI_Error_Create(&error);
}

}  // namespace hlo

extern "C" {
__attribute__((visibility("default"))) XLA_FFI_TypeId hlo_owner_type = {0};
__attribute__((visibility("default"))) XLA_FFI_TypeInfo hlo_owner_info = {
    XLA_FFI_TypeInfo_STRUCT_SIZE, nullptr, [](void* owner) { delete static_cast<hlo::Owner*>(owner); }};
}

// The handler for every stage. XLA's C API compiles far faster than its C++ wrapper.
EXPORT XLA_FFI_Error* hlo_handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    metadata->state_type_id = hlo_owner_type;
    return nullptr;
  }
  try {
    return frame->stage == XLA_FFI_ExecutionStage_INSTANTIATE ? hlo::hold_program(frame, &hlo_owner_type)
                                                              : hlo::initialize_or_execute(frame);
  } catch (const hlo::OutOfMemory& error) {
    return hlo::ffi_error(frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED, error.what());
  } catch (const std::exception& error) {
    return hlo::ffi_error(frame, XLA_FFI_Error_Code_INTERNAL, error.what());
  }
}

// Returns null if the host has no memory for it.
EXPORT hlo::Owner* hlo_load(int64_t id, const char* description) try {
  hlo::Reader in(description);
  auto owner = std::make_unique<hlo::Owner>(hlo::read_program(in));
  hlo::Registry::get().add(id, *owner);
  return owner.release();
} catch (const std::bad_alloc&) {
  return nullptr;
}

EXPORT void hlo_release(hlo::Owner* owner) { delete owner; }

// Returns 0, or with a message 1 for lack of memory and 2 for any other failure.
EXPORT int hlo_run(hlo::Owner* owner, char** addresses, void* stream, char* message, size_t capacity) try {
  hlo::Slots slots(addresses, addresses + (*owner)->caller_slots);
  (*owner)->run(slots, stream);
  return 0;
} catch (const std::exception& error) {
  std::strncpy(message, error.what(), capacity - 1);
  return dynamic_cast<const hlo::OutOfMemory*>(&error) ? 1 : 2;
}
