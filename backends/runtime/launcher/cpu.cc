// Runs a program of C kernels, loops and conditionals included, in one native call. cpu.py describes it.
#include <dlfcn.h>

#include <cfenv>
#include <cstdlib>

#include "arenas.h"
#include "entry.h"
#include "pool.h"

namespace hlo {
namespace {

constexpr size_t kAlignment = 256;

// Keeps loaded the library that a function is in. XLA may hold a program after Python has closed that library.
std::shared_ptr<void> hold_library(KernelFunction function) {
  Dl_info place;
  if (!function || !dladdr(reinterpret_cast<void*>(function), &place)) return nullptr;
  void* library = dlopen(place.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  if (!library) throw std::bad_alloc();
  return {library, dlclose};
}

struct Step {
  enum Kind { kLaunch, kRepeat, kWhile, kIf, kSwitch };

  struct Sequence {
    std::vector<Step> steps;

    explicit Sequence(Reader& in) : steps(in.list<Step>()) {}
    void run(const Slots& slots, void** arguments) const {
      for (const Step& step : steps) step.run(slots, arguments);
    }
  };

  Kind kind;
  KernelFunction function;
  std::shared_ptr<void> library = hold_library(function);
  int64_t count;              // programs or trips
  std::vector<Place> places;  // a kernel's arguments, or the one that control flow tests
  std::vector<Sequence> sequences;

  explicit Step(Reader& in)
      : kind(static_cast<Kind>(in.word())),
        function(reinterpret_cast<KernelFunction>(in.word())),
        count(in.word()),
        places(in.list<Place>()),
        sequences(in.list<Sequence>()) {}

  void run(const Slots& slots, void** arguments) const {
    switch (kind) {
      case kLaunch:
        for (size_t i = 0; i < places.size(); ++i) arguments[i] = places[i].in(slots);
        return Pool::run(function, arguments, count);
      case kRepeat:
        for (int64_t trip = 0; trip < count; ++trip) sequences[0].run(slots, arguments);
        return;
      case kWhile:
        while (sequences[0].run(slots, arguments), *places[0].in(slots)) sequences[1].run(slots, arguments);
        return;
      case kIf:
        return sequences[*places[0].in(slots) ? 0 : 1].run(slots, arguments);
      case kSwitch:
        uint32_t index;  // unsigned, so that a negative one is past the end too
        std::memcpy(&index, places[0].in(slots), sizeof index);
        return sequences[std::min<size_t>(index, sequences.size() - 1)].run(slots, arguments);
    }
  }
};

// XLA's threads flush denormals to zero, and our kernels must not. The pool's threads inherit this when they start.
class DefaultFloatingPoint {
 public:
  DefaultFloatingPoint() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatingPoint() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

// The caller's allocator maps a large result afresh for each run. Touching it in small pages can take longer than
// the kernels do.
struct FreshBuffer {
  Place place;
  int64_t bytes;

  explicit FreshBuffer(Reader& in) : place(in), bytes(in.word()) {}
};

class CpuProgram : public Program {
 public:
  explicit CpuProgram(Reader& in)
      : Program(in),
        constants_(aligned_copy(in.bytes()), std::free),
        arena_bytes_(in.word()),
        fresh_(in.list<FreshBuffer>()),
        most_arguments_(in.word()),
        main_(in) {}

  void run(Slots& slots, void*) override {
    DefaultFloatingPoint environment;
    for (const FreshBuffer& buffer : fresh_) ask_for_huge_pages(buffer.place.in(slots), buffer.bytes);
    Arena arena(slots.back() ? 0 : arena_bytes_);
    if (!slots.back()) slots.back() = arena.start();
    slots.push_back(constants_.get());
    std::vector<void*> arguments(most_arguments_);
    main_.run(slots, arguments.data());
  }

 private:
  static char* aligned_copy(const std::string& data) {
    void* copy = std::aligned_alloc(kAlignment, (data.size() / kAlignment + 1) * kAlignment);
    if (!copy) throw std::bad_alloc();
    return static_cast<char*>(std::memcpy(copy, data.data(), data.size()));
  }

  std::unique_ptr<char, void (*)(void*)> constants_;
  size_t arena_bytes_;
  std::vector<FreshBuffer> fresh_;
  size_t most_arguments_;
  Step::Sequence main_;
};

}  // namespace

const bool kRunsOnStream = false;

std::shared_ptr<Program> read_program(Reader& in) { return std::make_shared<CpuProgram>(in); }

}  // namespace hlo
