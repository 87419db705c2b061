#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <utility>

namespace pipewright {

// This map forgets its least recently used entries once it has too many, or once their weights add up to too much. The
// newest entry always stays.
template <class Key, class Mapped>
class LruCache {
 public:
  LruCache(size_t most_entries, size_t most_weight) : most_entries_(most_entries), most_weight_(most_weight) {}
  LruCache(const LruCache&) = delete;
  LruCache& operator=(const LruCache&) = delete;

  // What these two return is valid until the next `insert` or `clear`. The key to insert must be absent.
  const Mapped* find(const Key& key) {
    const auto found = positions_.find(key);
    if (found == positions_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->mapped;
  }

  const Mapped& insert(const Key& key, Mapped mapped, size_t weight) {
    entries_.push_front({key, std::move(mapped), weight});
    positions_[key] = entries_.begin();
    weight_ += weight;
    while (entries_.size() > 1 && (entries_.size() > most_entries_ || weight_ > most_weight_)) {
      weight_ -= entries_.back().weight;
      positions_.erase(entries_.back().key);
      entries_.pop_back();
    }
    return entries_.front().mapped;
  }

  void clear() {
    positions_.clear();
    entries_.clear();
    weight_ = 0;
  }

 private:
  struct Entry {
    Key key;
    Mapped mapped;
    size_t weight;
  };

  size_t most_entries_;
  size_t most_weight_;
  size_t weight_ = 0;
  std::list<Entry> entries_;  // The most recently used comes first.
  std::map<Key, typename std::list<Entry>::iterator> positions_;
};

}  // namespace pipewright
