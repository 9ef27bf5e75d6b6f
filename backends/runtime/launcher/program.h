// What a launcher's program is made of, and how it is read.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace hlo {

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Reads what `Writer` in wire.py wrote.
class Reader {
 public:
  explicit Reader(const char* data) : next_(data) {}

  int64_t word() {
    int64_t value;
    std::memcpy(&value, next_, sizeof value);
    next_ += sizeof value;
    return value;
  }

  std::string bytes() {
    int64_t size = word();
    next_ += size;
    return std::string(next_ - size, size);
  }

  template <typename T>
  std::vector<T> words() {
    std::vector<T> values(word());
    for (T& value : values) value = static_cast<T>(word());
    return values;
  }

  template <typename T>
  std::vector<T> list() {
    std::vector<T> items;
    for (int64_t left = word(); left > 0; --left) items.emplace_back(*this);
    return items;
  }

 private:
  const char* next_;
};

// The base address of each parameter, each result and the arena, to which a launcher appends its own memory.
using Slots = std::vector<char*>;

struct Place {
  int64_t slot = 0, offset = 0;

  Place() = default;
  explicit Place(Reader& in) : slot(in.word()), offset(in.word()) {}
  char* in(const Slots& slots) const { return slots[slot] + offset; }
};

struct Program {
  size_t caller_slots;

  explicit Program(Reader& in) : caller_slots(in.word()) {}
  virtual ~Program() = default;
  // Does whatever `run` would have to load or allocate for these addresses, and launches nothing.
  virtual void initialize(Slots&, void*) {}
  // Safe to call from several threads at once.
  virtual void run(Slots& slots, void* stream) = 0;
};

std::shared_ptr<Program> read_program(Reader& in);
extern const bool kRunsOnStream;

}  // namespace hlo
