#include "kernels/attention.h"

#include <ATen/native/CPUBlas.h>

#include <bit>

#include "kernels/cpu/rows.h"
#include "kernels/loops.h"

namespace pipewright::kernels {
namespace {

// Queries and keys are padded to multiples of this. LibTorch compiles, and keeps, a matmul kernel for every shape and
// stride that it is asked for, so those must be few however many lengths a job sees.
constexpr int64_t kBlock = 32;

int64_t padded(int64_t count) { return at::divup(count, kBlock) * kBlock; }

struct Matrix {
  float* data;
  int64_t stride;

  float* row(int64_t index) const { return data + index * stride; }
  Matrix from(int64_t index) const { return {row(index), stride}; }
  Matrix right_of(int64_t column) const { return {data + column, stride}; }
};

// Computes c = a b, or c += a b if `add` is set. `a` is [m, k] and `b` is [k, n].
void multiply(Matrix c, bool add, Matrix a, Matrix b, int64_t m, int64_t k, int64_t n) {
  at::native::cpublas::brgemm(m, n, k, a.stride, b.stride, c.stride, add, a.data, b.data, c.data);
}

void transpose(Matrix to, Matrix from, int64_t rows, int64_t columns) {
  cpu::transpose(from.data, from.stride, to.data, to.stride, rows, columns);
}

void copy(Matrix to, Matrix from, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) std::copy_n(from.row(row), columns, to.row(row));
}

// Copies up to a block of rows, and clears the rest of the block.
void load_block(Matrix to, Matrix from, int64_t rows) {
  copy(to, from, rows, to.stride);
  std::fill(to.row(rows), to.row(kBlock), 0);
}

Matrix head_of(const at::Tensor& tensor, int64_t batch, int64_t head) {
  return {floats(tensor, batch * tensor.stride(0) + head * tensor.stride(1)), tensor.stride(2)};
}

at::Tensor with_whole_rows(const at::Tensor& tensor) {
  return tensor.stride(-1) == 1 || tensor.size(-1) == 1 ? tensor : tensor.contiguous();
}

at::Tensor heads_like(const at::Tensor& tensor, int64_t width) {
  return at::empty({tensor.size(0), tensor.size(2), tensor.size(1), width}, at::kFloat).transpose(1, 2);
}

// A Range has the keys that a block of queries may see. Both ends are multiples of kBlock.
struct Range {
  int64_t begin;
  int64_t end;
};

// A key whose bias lies this far below that of another gets a weight of exactly zero.
constexpr float kGap = 5e8;

Range range_shown(Matrix mask, int64_t queries, int64_t keys) {
  Range range{keys, 0};
  for (int64_t query = 0; query < queries; ++query) {
    const std::span<const float> row(mask.row(query), keys);
    const float least = cpu::largest(row.data(), keys) - kGap;
    const auto is_shown = [&](float bias) { return !(bias < least) && bias != -INFINITY; };
    range.begin = std::ranges::find_if(row.first(range.begin), is_shown) - row.begin();
    range.end = std::find_if(row.rbegin(), row.rend() - range.end, is_shown).base() - row.begin();
  }
  // A block that sees nothing still takes some keys, to which the softmax gives zeros.
  if (range.begin >= range.end) return {0, kBlock};
  return {range.begin / kBlock * kBlock, padded(range.end)};
}

// A Layout is an Attention as the heads take it, with what they have in common.
struct Layout : Attention {
  explicit Layout(const Attention& given) : Attention(given) {
    for (at::Tensor* tensor : {&query, &key, &value}) *tensor = with_whole_rows(*tensor);
    if (mask.defined()) prepare_mask();
    if (!live_queries.defined()) return;
    is_live.resize(query.size(0) * query.size(1) * blocks);
    for (const int64_t row : std::span(live_queries.data_ptr<int64_t>(), live_queries.numel()))
      is_live[row / query.size(2) * blocks + row % query.size(2) / kBlock] = true;
  }

  void prepare_mask() {
    if (mask.scalar_type() == at::kBool) {
      mask = at::full(mask.sizes(), -INFINITY, at::kFloat).masked_fill_(mask, 0);
    }
    mask = with_whole_rows(mask.expand({query.size(0), query.size(1), query.size(2), key.size(2)}));
    for (int64_t batch = 0; batch < query.size(0); ++batch) {
      for (int64_t head = 0; head < query.size(1); ++head) {
        for (int64_t first = 0; first < query.size(2); first += kBlock) {
          const bool repeats = head > 0 && mask.stride(1) == 0;
          ranges.push_back(repeats ? Range(ranges[ranges.size() - blocks])
                                   : range_shown(head_of(mask, batch, head).from(first),
                                                 std::min(kBlock, query.size(2) - first), key.size(2)));
        }
      }
    }
  }

  int64_t blocks = at::divup(query.size(2), kBlock);
  // These have an entry for each block of queries of each head, or are empty.
  std::vector<Range> ranges;
  std::vector<bool> is_live;
};

// A Head does one thread's work on one head of keys after another.
class Head {
 public:
  explicit Head(const Layout& attention) : attention_(attention) {}

  void forward(int64_t batch, int64_t key_head, const at::Tensor& output) {
    copy(values_, head_of(attention_.value, batch, key_head), key_count_, value_width_);
    for_each_block(batch, key_head, [&](const Block& block) {
      drop(block, weights_);
      multiply(outputs_, false, weights_, values_.from(block.first_key), kBlock, block.keys, value_width_);
      copy(head_of(output, batch, block.head).from(block.first), outputs_, block.queries, value_width_);
    });
  }

  // The matmuls take no transposed factor, so the gradients of keys and values are summed as their transposes.
  void backward(int64_t batch, int64_t key_head, const at::Tensor& dy, const std::array<at::Tensor, 3>& gradients) {
    if (keys_.data == nullptr) allocate_for_backward();
    copy(keys_, head_of(attention_.key, batch, key_head), key_count_, width_);
    transpose(values_t_, head_of(attention_.value, batch, key_head), key_count_, value_width_);
    std::fill_n(dkeys_t_.data, width_ * stride_, 0);
    std::fill_n(dvalues_t_.data, value_width_ * stride_, 0);

    for_each_block(batch, key_head, [&](const Block& block) {
      load_block(outputs_, head_of(dy, batch, block.head).from(block.first), block.queries);
      multiply(dweights_, false, outputs_, values_t_.right_of(block.first_key), kBlock, value_width_, block.keys);
      drop(block, dweights_);
      for (int64_t row = 0; row < kBlock; ++row) {
        cpu::softmax_backward(weights_.row(row), dweights_.row(row), attention_.scale, block.keys);
      }
      drop(block, weights_);
      transpose(block_t_, outputs_, kBlock, value_width_);
      multiply(dvalues_t_.right_of(block.first_key), true, block_t_, weights_, value_width_, kBlock, block.keys);
      transpose(block_t_, queries_, kBlock, width_);
      multiply(dkeys_t_.right_of(block.first_key), true, block_t_, dweights_, width_, kBlock, block.keys);
      multiply(queries_, false, dweights_, keys_.from(block.first_key), kBlock, block.keys, width_);
      copy(head_of(gradients[0], batch, block.head).from(block.first), queries_, block.queries, width_);
    });
    transpose(head_of(gradients[1], batch, key_head), dkeys_t_, width_, key_count_);
    transpose(head_of(gradients[2], batch, key_head), dvalues_t_, value_width_, key_count_);
  }

 private:
  struct Block {
    int64_t head;
    int64_t first;
    int64_t queries;
    int64_t first_key;
    int64_t keys;       // This counts the keys that any of the queries may see, with padding.
    int64_t first_row;  // The index counts the rows of all heads.
  };

  Matrix zeros(int64_t rows, int64_t stride) {
    return {floats(buffers_.emplace_back(at::zeros({rows * stride}, at::kFloat))), stride};
  }

  void allocate_for_backward() {
    keys_ = zeros(padded(key_count_), width_);
    values_t_ = zeros(value_width_, stride_);
    dkeys_t_ = zeros(width_, stride_);
    dvalues_t_ = zeros(value_width_, stride_);
    dweights_ = zeros(kBlock, stride_);
    block_t_ = zeros(std::max(width_, value_width_), kBlock);
  }

  // Calls `visit` when `queries_` and `weights_` hold a block.
  template <class Visit>
  void for_each_block(int64_t batch, int64_t key_head, Visit visit) {
    const int64_t heads = attention_.query.size(1);
    const int64_t length = attention_.query.size(2);
    const int64_t group = heads / attention_.key.size(1);
    transpose(keys_t_, head_of(attention_.key, batch, key_head), key_count_, width_);
    for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
      for (int64_t first = 0; first < length; first += kBlock) {
        const int64_t index = (batch * heads + head) * attention_.blocks + first / kBlock;
        if (!attention_.is_live.empty() && !attention_.is_live[index]) continue;
        const Range range =
            attention_.ranges.empty() ? Range{0, padded(visible(first + kBlock - 1))} : attention_.ranges[index];
        const Block block{head,
                          first,
                          std::min(kBlock, length - first),
                          range.begin,
                          range.end - range.begin,
                          (batch * (heads + attention_.other_heads) + attention_.first_head + head) * length + first};
        load_block(queries_, head_of(attention_.query, batch, head).from(first), block.queries);
        weigh(block, attention_.mask.defined() ? head_of(attention_.mask, batch, head).from(first) : Matrix());
        visit(block);
      }
    }
  }

  int64_t visible(int64_t query) const { return attention_.causal ? std::min(query + 1, key_count_) : key_count_; }

  void weigh(const Block& block, Matrix mask) {
    multiply(weights_, false, queries_, keys_t_.right_of(block.first_key), kBlock, width_, block.keys);
    for (int64_t row = 0; row < block.queries; ++row) {
      const int64_t seen = std::min(visible(block.first + row) - block.first_key, block.keys);
      float* scores = weights_.row(row);
      cpu::softmax(scores, attention_.scale, mask.data != nullptr ? mask.row(row) + block.first_key : nullptr, seen);
      std::fill(scores + seen, scores + block.keys, 0);
    }
  }

  void drop(const Block& block, Matrix matrix) const {
    for (int64_t row = 0; attention_.dropout.probability > 0 && row < block.queries; ++row) {
      cpu::drop(attention_.dropout, block.first_row + row, block.first_key, matrix.row(row), block.keys);
    }
  }

  const Layout& attention_;
  int64_t key_count_ = attention_.key.size(2);
  int64_t width_ = attention_.key.size(3);
  int64_t value_width_ = attention_.value.size(3);
  // This is the stride of a row over the keys. The extra cache line keeps a column's elements out of one cache set.
  int64_t stride_ = static_cast<int64_t>(std::bit_ceil<uint64_t>(padded(key_count_))) + 16;

  // The matrices whose names end in _t are transposed. Their padding stays zero.
  std::vector<at::Tensor> buffers_;
  Matrix keys_t_ = zeros(width_, stride_);
  Matrix values_ = zeros(padded(key_count_), value_width_);
  Matrix queries_ = zeros(kBlock, width_);
  Matrix weights_ = zeros(kBlock, stride_);
  Matrix outputs_ = zeros(kBlock, value_width_);
  Matrix keys_{};
  Matrix values_t_{};
  Matrix dkeys_t_{};
  Matrix dvalues_t_{};
  Matrix dweights_{};
  Matrix block_t_{};
};

template <class Work>
void for_each_head(const Attention& given, Work work) {
  const Layout attention(given);
  const int64_t heads = attention.key.size(1);
  parallel_for(attention.key.size(0) * heads, 1, [&](int64_t begin, int64_t end) {
    Head head(attention);
    for (int64_t i = begin; i < end; ++i) work(head, i / heads, i % heads);
  });
}

}  // namespace

at::Tensor Attention::forward() const {
  at::Tensor output = heads_like(query, value.size(3));
  if (live_queries.defined()) output.zero_();
  for_each_head(*this, [&](Head& head, int64_t batch, int64_t index) { head.forward(batch, index, output); });
  return output;
}

std::array<at::Tensor, 3> Attention::backward(const at::Tensor& dy) const {
  const at::Tensor gradient = with_whole_rows(dy);
  std::array gradients{heads_like(query, query.size(3)), heads_like(key, key.size(3)),
                       heads_like(value, value.size(3))};
  if (live_queries.defined()) gradients[0].zero_();
  for_each_head(*this,
                [&](Head& head, int64_t batch, int64_t index) { head.backward(batch, index, gradient, gradients); });
  return gradients;
}

}  // namespace pipewright::kernels
