#include "tensors/write_watch.h"

#include <absl/container/flat_hash_map.h>
#include <c10/core/impl/COW.h>

#include <mutex>

namespace pipewright {
namespace {

bool is_copy_on_write(c10::StorageImpl& storage) {
  return c10::impl::cow::is_cow_data_ptr(storage._mutable_data_ptr_no_checks());
}

}  // namespace

struct WriteWatch::Period {
  // A memory is copy-on-write again in its next period, so the latest period of each is listed.
  struct Latest {
    std::recursive_mutex mutex;
    absl::flat_hash_map<const c10::StorageImpl*, std::weak_ptr<Period>> periods;
  };
  static Latest& latest() {
    static auto& latest = *new Latest;
    return latest;
  }

  explicit Period(const c10::Storage& watched) : storage(watched.getWeakStorageImpl()) {}
  Period(const Period&) = delete;
  Period& operator=(const Period&) = delete;
  ~Period() {
    const std::scoped_lock lock(latest().mutex);
    if (is_over) return;
    latest().periods.erase(storage._unsafe_get_target());
    const c10::intrusive_ptr<c10::StorageImpl> alive = storage.lock();
    if (alive && is_copy_on_write(*alive)) alive->mutable_data();
  }

  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  bool is_over = false;
};

WriteWatch::WriteWatch(const at::Tensor& tensor) {
  // A memory that NumPy has seen is not resizable, and NumPy keeps its pointer.
  if (!tensor.has_storage() || !tensor.storage().resizable()) return;
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  const std::scoped_lock lock(Period::latest().mutex);
  auto& periods = Period::latest().periods;
  if (const auto earlier = periods.extract(&storage)) period_ = earlier.mapped().lock();
  if (period_ && !is_copy_on_write(storage)) std::exchange(period_, nullptr)->is_over = true;
  if (!period_ && c10::impl::cow::lazy_clone_storage(storage)) period_ = std::make_shared<Period>(tensor.storage());
  if (period_) periods[&storage] = period_;
}

bool WriteWatch::is_unwritten() const {
  if (!period_ || period_->is_over) return false;
  const c10::intrusive_ptr<c10::StorageImpl> alive = period_->storage.lock();
  return alive && is_copy_on_write(*alive);
}

bool WriteWatch::vouches_for(const at::Tensor& tensor) const {
  return is_unwritten() && tensor.has_storage() &&
         tensor.storage().unsafeGetStorageImpl() == period_->storage._unsafe_get_target();
}

}  // namespace pipewright
