// Shares matrix products among the threads. The split decides who computes an output, never how.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "buffers.h"

namespace saguaro {

// Consecutive rows, and the matrix that multiplies them.
struct Group {
  const Matrix* matrix;
  int first, count;
};

class Products {
 public:
  // The groups' matrices have one shape and format. prepare(first, count, to) writes a tile of their inputs.
  template <typename Prepare>
  void multiply(Pool& pool, const Product& product, std::span<const Group> groups, Prepare prepare, Rows out) {
    if (out.count == 0) return;
    const size_t row_bytes = product.row_bytes(*groups[0].matrix);
    const uint8_t* prepared = prepare_tiles(pool, product, groups, prepare, out);
    const int band_tiles = std::max<int>(1, kBandBytes / (product.tile_rows * row_bytes));
    pool.for_each(items_.size(), [&](int index) {
      const Item& item = items_[index];
      // A strip takes its panels `strips` apart, so that each follows on from the last strip's.
      const int first = item.first_strip * kStripPanels;
      for (int band = item.first_tile; band < item.end_tile; band += band_tiles) {
        for (int panel = first; panel < first + item.strips; ++panel) {
          for (int tile = band; tile < std::min(band + band_tiles, item.end_tile); ++tile) {
            const Rows rows = tiles_[tile];
            product.multiply(*item.matrix, prepared + rows.first * row_bytes, panel, item.strips, rows);
          }
        }
      }
    });
  }

  // Computes only the wanted strips of neighbouring panels. The other outputs get minus infinity.
  template <typename Prepare>
  void multiply_some(Pool& pool, const Product& product, Group group, std::span<const bool> wanted, Prepare prepare,
                     Rows out) {
    constexpr int kStripOutputs = kStripPanels * kLanes, kItemStrips = 64;
    if (out.count == 0) return;
    const Matrix& matrix = *group.matrix;
    const uint8_t* prepared = prepare_tiles(pool, product, {&group, 1}, prepare, out);
    pool.for_each(ceil_div(wanted.size(), kItemStrips), [&](int item) {
      const int first = item * kItemStrips, count = std::min<int>(kItemStrips, wanted.size() - first);
      const auto multiply = [&](int panel, int step) {
        for (const Rows rows : tiles_)
          product.multiply(matrix, prepared + rows.first * product.row_bytes(matrix), panel, step, rows);
      };
      // A whole item streams as in `multiply`.
      const bool is_whole = std::ranges::count(wanted.subspan(first, count), true) == count;
      for (int strip = first; strip < first + count; ++strip) {
        if (is_whole) {
          multiply(first * kStripPanels + strip - first, count);
        } else if (wanted[strip]) {
          multiply(strip * kStripPanels, 1);
        } else {
          const int outputs = std::min(kStripOutputs, matrix.outputs - strip * kStripOutputs);
          for (int row = 0; row < out.count; ++row) std::fill_n(out[row] + strip * kStripOutputs, outputs, -INFINITY);
        }
      }
    });
  }

 private:
  template <typename Prepare>
  const uint8_t* prepare_tiles(Pool& pool, const Product& product, std::span<const Group> groups, Prepare prepare,
                               Rows out) {
    const size_t row_bytes = product.row_bytes(*groups[0].matrix);
    uint8_t* prepared = aligned(prepared_, out.count * row_bytes);
    divide(groups, product.tile_rows, pool.threads(), out);
    pool.for_each(tiles_.size(), [&](int tile) {
      prepare(tiles_[tile].first, tiles_[tile].count, prepared + tiles_[tile].first * row_bytes);
    });
    return prepared;
  }

  // The weights go by once for each band of tiles, whose inputs meanwhile stay in the second cache.
  static constexpr size_t kBandBytes = 256 << 10;

  struct Item {
    const Matrix* matrix;
    int first_tile, end_tile, first_strip, strips;
  };

  // Items shrink: the first are long streams of memory, and the last even out the threads.
  void divide(std::span<const Group> groups, int tile_rows, int threads, Rows out) {
    tiles_.clear();
    items_.clear();
    const int strips = groups[0].matrix->panels / kStripPanels, shares = 2 * threads - 1;
    int left = strips * groups.size();
    for (const Group& group : groups) {
      const int first_tile = tiles_.size(), tiles = ceil_div(group.count, tile_rows);
      for (int tile = 0; tile < tiles; ++tile) {
        tiles_.push_back(part_of({out.data, out.stride, group.first, group.count}, tile, tiles));
      }
      for (int strip = 0; strip < strips;) {
        const int length = std::min(strips - strip, ceil_div(left, shares));
        items_.push_back({group.matrix, first_tile, first_tile + tiles, strip, length});
        strip += length;
        left -= length;
      }
    }
  }

  std::vector<uint8_t> prepared_;
  std::vector<Rows> tiles_;
  std::vector<Item> items_;
};

}  // namespace saguaro
