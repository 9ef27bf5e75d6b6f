// One kernel launch, and how its parameters follow from the addresses of a run. cuda.py describes it.
#pragma once

#include "driver.h"

namespace hlo {

struct Kernel {
  std::string name, image;
  unsigned threads, shared_bytes;

  explicit Kernel(Reader& in) : name(in.bytes()), image(in.bytes()), threads(in.word()), shared_bytes(in.word()) {}
};

struct TensorMap {
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  bool clear_large_flag;
  std::vector<cuuint64_t> dims, strides;  // minor first; strides are in bytes and leave out the first
  std::vector<cuuint32_t> box;

  explicit TensorMap(Reader& in)
      : type(static_cast<CUtensorMapDataType>(in.word())),
        swizzle(static_cast<CUtensorMapSwizzle>(in.word())),
        clear_large_flag(in.word()),
        dims(in.words<cuuint64_t>()),
        strides(in.words<cuuint64_t>()),
        box(in.words<cuuint32_t>()) {}

  void encode(CUtensorMap* map, char* address) const {
    static constexpr cuuint32_t kEveryElement[] = {1, 1, 1, 1, 1};
    CUDA(cuTensorMapEncodeTiled, map, type, dims.size(), address, dims.data(), strides.data(), box.data(),
         kEveryElement, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (clear_large_flag) reinterpret_cast<uint64_t*>(map)[1] &= ~(uint64_t{1} << 21);
  }
};

struct Parameter {
  enum Kind { kValue, kCondition, kAddress, kTensorMap };

  Kind kind;
  int64_t value = 0;  // the value itself, or which condition
  Place place;
  std::unique_ptr<TensorMap> tensor_map;

  explicit Parameter(Reader& in) : kind(static_cast<Kind>(in.word())) {
    if (has_place()) {
      place = Place(in);
    } else {
      value = in.word();
    }
    if (kind == kTensorMap) tensor_map = std::make_unique<TensorMap>(in);
  }
  bool has_place() const { return kind == kAddress || kind == kTensorMap; }
};

struct Call {
  int64_t kernel;
  unsigned programs;
  std::vector<Parameter> parameters;

  explicit Call(Reader& in) : kernel(in.word()), programs(in.word()), parameters(in.list<Parameter>()) {}

  bool moved(const Slots& before, const Slots& after) const {
    for (const Parameter& parameter : parameters) {
      if (parameter.has_place() && before[parameter.place.slot] != after[parameter.place.slot]) return true;
    }
    return false;
  }
};

// Room for one call's parameter values. The driver copies them, so it is used again for the next.
class ParameterValues {
 public:
  void** fill(const Call& call, const Slots& slots, const std::vector<CUgraphConditionalHandle>& conditions) {
    size_t count = call.parameters.size();
    if (values_.size() < count) {
      values_.resize(count);
      pointers_.clear();
      for (Value& value : values_) pointers_.push_back(&value);
    }
    for (size_t i = 0; i < count; ++i) {
      const Parameter& parameter = call.parameters[i];
      switch (parameter.kind) {
        case Parameter::kValue:
          values_[i].word = parameter.value;  // a narrower parameter takes the low bytes
          break;
        case Parameter::kCondition:
          values_[i].word = conditions[parameter.value];
          break;
        case Parameter::kAddress:
          values_[i].address = parameter.place.in(slots);
          break;
        case Parameter::kTensorMap:
          parameter.tensor_map->encode(&values_[i].map, parameter.place.in(slots));
      }
    }
    return pointers_.data();
  }

 private:
  union alignas(128) Value {
    uint64_t word;
    char* address;
    CUtensorMap map;
  };

  std::vector<Value> values_;
  std::vector<void*> pointers_;
};

}  // namespace hlo
