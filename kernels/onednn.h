// The kernels that call oneDNN share these utilities.
#pragma once

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>
#include <oneapi/dnnl/dnnl.hpp>

#include <random>
#include <unordered_map>

namespace pipewright::kernels::onednn {

inline const dnnl::engine& engine() {
  static const auto& cpu = *[] {
    // oneDNN's own cache would keep 400 MiB of code in a job whose shapes keep changing. `remembered` keeps less.
    dnnl::set_primitive_cache_capacity(0);
    return new dnnl::engine(dnnl::engine::kind::cpu, 0);
  }();
  return cpu;
}

inline dnnl::memory::desc describe(const at::Tensor& tensor) {
  return {tensor.sizes().vec(), dnnl::memory::data_type::f32, tensor.strides().vec()};
}

// Scratch memory comes from LibTorch's allocator, where it is counted and takes no page faults. With `add`, the
// result is added to what its tensor holds.
inline dnnl::primitive_attr attributes(bool add = false) {
  dnnl::primitive_attr result;
  result.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  dnnl::post_ops then;
  if (add) then.append_sum();
  result.set_post_ops(then);
  return result;
}

// A Routine is a primitive that is ready to run. One thread uses it at a time.
class Routine {
 public:
  Routine(const dnnl::primitive_desc_base& description, std::initializer_list<int> arguments)
      : primitive_(description.get()), scratch_bytes_(static_cast<int64_t>(description.scratchpad_desc().get_size())) {
    const auto add = [&](int argument) {
      memories_[argument] = {description.query_md(dnnl::query::exec_arg_md, argument), engine(), nullptr};
    };
    std::ranges::for_each(arguments, add);
    add(DNNL_ARG_SCRATCHPAD);
  }

  dnnl::memory::desc layout_of(int argument) const { return memories_.at(argument).get_desc(); }

  // Undefined tensors are left out.
  void run(std::initializer_list<std::pair<int, const at::Tensor&>> tensors) const {
    thread_local dnnl::stream stream(engine());
    const c10::DataPtr scratch = at::getCPUAllocator()->allocate(scratch_bytes_);
    memories_.at(DNNL_ARG_SCRATCHPAD).set_data_handle(scratch.get());
    for (const auto& [argument, tensor] : tensors) {
      if (tensor.defined()) memories_.at(argument).set_data_handle(tensor.data_ptr());
    }
    primitive_.execute(stream, memories_);
    stream.wait();
  }

 private:
  dnnl::primitive primitive_;
  int64_t scratch_bytes_;
  std::unordered_map<int, dnnl::memory> memories_;
};

using Key = absl::InlinedVector<int64_t, 32>;

// Returns what `make` returned for this key on this thread, unless that has been dropped to make room. The pointer is
// valid until the next call. The entry to drop is picked at random, which still keeps most of a cycle of keys that is
// slightly too long.
template <class Make>
const auto* remembered(Key key, Make make) {
  constexpr size_t kMostKeys = 256;
  thread_local absl::flat_hash_map<Key, decltype(make())> made;
  thread_local std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed)
  key.push_back(at::get_num_threads());
  if (const auto found = made.find(key); found != made.end()) return &found->second;
  if (made.size() == kMostKeys) made.erase(std::next(made.begin(), random() % kMostKeys));
  return &made.emplace(std::move(key), make()).first->second;
}

}  // namespace pipewright::kernels::onednn
