#include "engine/memory/meta_allocator.h"

#include <c10/core/Allocator.h>

#include <algorithm>
#include <atomic>
#include <memory>

namespace pipewright {
namespace {

class MetaAllocator final : public c10::Allocator {
 public:
  static MetaAllocator& installed() {
    static MetaAllocator& allocator = *new MetaAllocator;
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    const auto size = static_cast<int64_t>(bytes);
    peak_bytes = std::max<int64_t>(peak_bytes, live_bytes += size);
    return {nullptr, new int64_t(size), release, at::kMeta};
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {}

  std::atomic<int64_t> live_bytes = 0;
  std::atomic<int64_t> peak_bytes = 0;

 private:
  MetaAllocator() { c10::SetAllocator(at::kMeta, this); }

  static void release(void* size) { installed().live_bytes -= *std::unique_ptr<int64_t>(static_cast<int64_t*>(size)); }
};

}  // namespace

int64_t bytes_in_meta_tensors() { return MetaAllocator::installed().live_bytes; }

int64_t peak_of_meta_tensors() { return MetaAllocator::installed().peak_bytes; }

void reset_peak_of_meta_tensors() { MetaAllocator::installed().peak_bytes = bytes_in_meta_tensors(); }

}  // namespace pipewright
