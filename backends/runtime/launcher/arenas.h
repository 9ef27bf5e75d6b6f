// The arenas of CPU programs, which are kept from one run to the next.
//
// Memory that is fresh from the system is cleared page by page as it is first touched, and that can take longer than
// all of a program's kernels. An arena that no run has wanted for a second or two goes back to the system.
#pragma once

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <mutex>
#include <thread>

#include "program.h"

namespace hlo {

inline void ask_for_huge_pages(char* start, size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  uintptr_t address = reinterpret_cast<uintptr_t>(start);
  uintptr_t first = (address + kHugePage - 1) & -kHugePage, last = (address + bytes) & -kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// Holds an arena for as long as it lives.
class Arena {
 public:
  explicit Arena(size_t bytes) : block_(bytes ? spares().take(bytes) : Block{}) {}
  Arena(const Arena&) = delete;
  ~Arena() {
    if (block_.start) spares().keep(block_);
  }
  char* start() const { return block_.start; }

 private:
  struct Block {
    char* start = nullptr;
    size_t bytes = 0;
    bool is_wanted = true;  // by a run since the last sweep
  };

  // There are never more of them than runs have been at one time.
  class Spares {
   public:
    Block take(size_t bytes) {
      Block block;
      {
        std::lock_guard<std::mutex> lock(mutex_);
        if (!blocks_.empty()) block = blocks_.back(), blocks_.pop_back();
      }
      // Small runs do not keep a far larger arena from going back.
      if (block.bytes >= bytes) return {block.start, block.bytes, block.is_wanted || bytes > block.bytes / 4};
      if (block.start) munmap(block.start, block.bytes);
      void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (start == MAP_FAILED) {
        throw OutOfMemory("the host has no room for " + std::to_string(bytes / 1000000) + " MB of temporary arrays");
      }
      ask_for_huge_pages(static_cast<char*>(start), bytes);
      return {static_cast<char*>(start), bytes};
    }

    void keep(Block block) noexcept try {
      std::lock_guard<std::mutex> lock(mutex_);
      if (!is_swept_) std::thread([this] { sweep(); }).detach();
      is_swept_ = true;
      blocks_.push_back(block);
    } catch (const std::exception&) {
      munmap(block.start, block.bytes);
    }

   private:
    void sweep() {
      for (bool any_left = true; any_left;) {
        sleep(1);
        std::lock_guard<std::mutex> lock(mutex_);
        size_t kept = 0;
        for (Block block : blocks_) {
          if (block.is_wanted) {
            blocks_[kept++] = {block.start, block.bytes, false};
          } else {
            munmap(block.start, block.bytes);
          }
        }
        blocks_.resize(kept);
        any_left = is_swept_ = kept > 0;
      }
    }

    std::mutex mutex_;
    std::vector<Block> blocks_;
    bool is_swept_ = false;
  };

  static Spares& spares() {
    // Never destroyed, as its thread may outlive static destructors. A forked child lacks that thread.
    static Spares* spares = (pthread_atfork(nullptr, nullptr, [] { spares = new Spares; }), new Spares);
    return *spares;
  }

  Block block_;
};

}  // namespace hlo
