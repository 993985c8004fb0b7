// What every instruction set provides: the data that kernels see, and the table of kernels.
//
// A kernel is single-threaded and computes the part of an output that it is told to. The order of
// every sum is fixed by the shapes alone, so a row gets the same bits whatever runs beside it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace saguaro {

// Lanes in a logical vector on every instruction set, so that all share one memory layout.
constexpr int kLanes = 16;
// A panel holds kLanes output channels. A product reads this many panels side by side.
constexpr int kStripPanels = 2;
// Inputs are padded to a multiple of the largest quantised block.
constexpr int kInputAlignment = 32;

enum class Storage { kFloat32, kFloat16, kBFloat16, kInt8, kInt4 };

// A packed weight matrix. ops/cpu_layout.py writes the layout and describes it.
struct Matrix {
  const uint8_t* data;
  const float* bias;  // null, or one value for each padded output
  Storage storage;
  int block;         // inputs that share a scale, 16 or 32; unused by the float types
  bool has_offset;   // a quantised block adds an offset after scaling
  bool wide_scales;  // scales and offsets are float32, not float16
  int outputs, inputs;
  int panels, padded_inputs;
  size_t panel_bytes;
};

// One token of a batch. kv/batch.py has the same fields in the same order.
struct Row {
  int32_t token, position;
  int32_t slot;        // where its own key and value go
  int32_t pages_at;    // where its page table starts in Batch::pages
  int32_t shared;      // positions below this are found through the page table
  int32_t private_at;  // the slots of the remaining positions start here in Batch::slots
};

struct Batch {
  const Row* rows;
  const int32_t* pages;
  const int32_t* slots;
  int page_size;
};

// One layer's keys and values: [slot / kLanes][kv head][keys, values][kLanes * padded_dim].
// Keys lie as [dim][slot], so that a lane scores one key; values as [slot][dim].
struct Cache {
  uint8_t* data;
  bool half;  // float16, else float32
  int kv_heads, head_dim, padded_dim;
};

struct HeadNorm {
  const float* query;  // both null, or both of head_dim values
  const float* key;
  float eps;
};

struct Filter {
  double temperature, top_p, min_p;
  int top_k;
};

struct Draw {
  double temperature;  // scales the noise; 0 adds none
  float floor;         // lower logits are out
  uint64_t key;
};

// Rows [first, first + count) of a row-major array.
struct Rows {
  float* data;
  size_t stride;
  int first, count;
  float* operator[](int index) const { return data + (first + index) * stride; }
};

// A matrix product, for one storage format. Inputs are first rewritten, one tile of rows at a time.
struct Product {
  int tile_rows;
  size_t (*row_bytes)(const Matrix&);
  void (*prepare)(const Matrix&, Rows tile, uint8_t* prepared);
  // Computes kStripPanels panels, `step` apart from `panel` on, for one prepared tile.
  void (*multiply)(const Matrix&, const uint8_t* prepared, int panel, int step, Rows out);
  void (*read_channel)(const Matrix&, int channel, float* out);
};

struct Kernels {
  Product (*product)(const Matrix&);
  void (*add)(const float* a, const float* b, float* out, int width);
  void (*norm)(const float* x, const float* weight, float eps, float* out, int width);
  void (*gate)(const float* gate_up, float* out, int width);
  // Normalises and rotates one row's queries and keys in place, then stores its keys and values.
  void (*rotate_and_store)(const Cache&, const HeadNorm&, int heads, const float* cos_sin, int slot, float* qkv);
  void (*copy_slot)(const Cache&, int from, int to);
  // Attention of one KV head for rows that share a page table.
  void (*attend)(const Cache&, const Batch&, int heads, int kv_head, Rows qkv, Rows out);
  float (*cutoff)(const float* logits, int vocab, const Filter&);
  double (*normalizer)(const float* logits, int vocab, double temperature, float floor);
  void (*draw)(const float* logits, int vocab, const Draw&, int count, int64_t* tokens, float* scores);
};

}  // namespace saguaro
